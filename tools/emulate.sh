#!/usr/bin/env bash
# Usage: emulate.sh baseline|aarch64 [PYTEST ARGUMENTS]
#
# Runs the tests of the C++ core under qemu-user: on an x86-64 processor without AVX, or cross-compiled for Arm.
set -euo pipefail

machine=$1
shift
(($#)) || set -- tests/kernels tests/model/test_graph.py tests/stats/test_least_squares.py
work=$PWD/build/$machine
site=$work/site
mkdir -p "$site"

# Usage: wrap_python PYTHON QEMU...
# Sets $emulated to a script that runs PYTHON under QEMU. Python treats that script as its executable, so it finds
# the library beside it, and starts child processes through it.
wrap_python() {
  emulated=$1-$machine
  printf '#!/usr/bin/env bash\nPYTHONPATH=%q exec %s -0 "$0" %q -s "$@"\n' \
    "$site" "$(printf '%q ' "${@:2}")" "$1" >"$emulated"
  chmod +x "$emulated"
}

prepare_baseline() {
  # Nehalem is the oldest processor that NumPy's wheels run on.
  local qemu=(qemu-x86_64 -cpu Nehalem)
  "${CXX:-c++}" -x c++ -o "$work/avx" - <<<'int main() { asm("vzeroupper"); }'
  if { (ulimit -c 0 && "${qemu[@]}" "$work/avx"); } 2>/dev/null; then
    echo "This qemu runs AVX on a processor without it, so the tests could not detect AVX code." >&2
    exit 1
  fi
  # The usual build of Polars, which some tests use, needs AVX2 itself.
  python -m pip install --quiet --upgrade --no-deps --target "$site" \
    "polars-runtime-compat==$(python -c 'import polars; print(polars.__version__)')"
  wrap_python "$(command -v python)" "${qemu[@]}"
}

prepare_aarch64() {
  # conda-forge's Arm Python is unpacked into a directory. It runs on the C library of Debian's cross-compiler.
  local root=$work/root version
  version=$(<.python-version)
  if [[ ! -e $root/bin/python$version ]]; then
    micromamba create --quiet --yes --prefix "$root" --platform linux-aarch64 --channel conda-forge \
      "python=$version" libgomp libstdcxx
  fi
  wrap_python "$root/bin/python$version" qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu

  if ! cmp -s pyproject.toml "$site/pyproject.toml"; then
    local install=(python -m pip install --quiet --no-warn-conflicts --upgrade --target "$site" --only-binary :all:
      --python-version "$version" --platform=manylinux{2014,_2_24,_2_26,_2_27,_2_28,_2_34}_aarch64)
    "${install[@]}" --only-deps .
    "${install[@]}" --group build --group test pip
    # CMake and Ninja run on the host.
    rm -rf "${site:?}"/{cmake,ninja}{,-*}
    cp pyproject.toml "$site"
  fi
  CXX=aarch64-linux-gnu-g++ \
    CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CROSSCOMPILING_EMULATOR=env" \
    "$emulated" -m pip install --quiet --no-build-isolation --no-deps --no-compile --upgrade --target "$site" \
    -Cbuild-dir="$work/cmake" .
}

"prepare_$machine"
unset OPENBLAS_CORETYPE # it would make NumPy use the instructions of the real processor
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive
"$emulated" -c "import platform, steelyard; info = steelyard.build_info(); print(platform.machine(), info)
assert info.instruction_sets == ('baseline',)"
# qemu-user 7.2 itself aborts when a forked child starts a thread.
"$emulated" -m pytest -q -k "not forked" "$@"
