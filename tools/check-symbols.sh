#!/usr/bin/env bash
# Usage: check-symbols.sh BUILD_DIR
#
# Code built for AVX must be reachable only through its own kernel tables. So each function that its object files share
# with the linker must carry the instruction set's name, and none may run when the module loads.
set -euo pipefail

[[ $(uname -sm) == "Linux x86_64" ]] || { echo "Instruction sets: checked on x86-64 Linux only."; exit 0; }
for isa in avx2 avx512; do
  symbols=$(nm --defined-only --demangle --print-file-name "$1/CMakeFiles/simd_$isa.dir"/cpp/simd/{,train/}*.o)
  if grep -E " [TW] |_GLOBAL__sub_I" <<<"$symbols" | grep -vE "(steelyard::|xsimd_)$isa::"; then
    echo "These $isa functions could be run on a processor that lacks it. See cpp/simd/dispatch.hpp." >&2
    exit 1
  fi
done
echo "Instruction sets: no AVX function is shared."
