#!/usr/bin/env bash
# Builds the sdist and, from it, a portable Linux wheel in wheelhouse/. Then installs that wheel, and the last commit
# by its git URL, each into a new environment outside the checkout, runs the demo there, and exports its model.
set -euo pipefail

checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

rm -rf dist wheelhouse
python -m build
auditwheel repair --wheel-dir wheelhouse dist/*.whl

for source in "$checkout"/wheelhouse/*.whl "git+file://$checkout"; do
  echo "Installing $source"
  cd "$(mktemp -d -p "$scratch")"
  python -m venv venv
  venv/bin/python -m pip install --quiet --no-compile "$source"
  venv/bin/python -c "import steelyard; info = steelyard.build_info(); print(info); assert info.openmp"
  venv/bin/steelyard demo -o demo
  test -n "$(find demo -name '*.png' -size +0)"
  venv/bin/steelyard export "$(find demo -name model.steelyard -print -quit)" --kind joint -o demo.hpp
  "${CXX:-c++}" -std=c++17 -fsyntax-only -x c++ demo.hpp
done
