#!/usr/bin/env bash
# Gathers in .whl/ what the GPU commands need on a machine with no network: the built library, the
# device tests' binary and some packages. It takes Catch2 from conda-forge, through micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# A fixed place, since CMake remembers where it found Catch2.
bundle=$PWD/build/gpu-bundle/bundle
rm -rf "$bundle"

# These wheels suit any Python from 3.11 on.
download=(python -m pip download -q --only-binary=:all: -c requirements-dev.txt -d "$bundle")
"${download[@]}" --no-deps torchao
"${download[@]}" pytest pytest-timeout pytest-xdist pybind11 tqdm

# Catch2 travels with the C++ runtime that it was built for.
micromamba create -q -y -p "$work/conda" -c conda-forge 'catch2>=3'
mkdir "$bundle/catch2"
(cd "$work/conda" && cp -rLp --parents include/catch2 lib/cmake/Catch2 lib/libCatch2*.so.* \
  lib/libstdc++.so.6 lib/libgcc_s.so.1 "$bundle/catch2")
strip --strip-unneeded "$bundle"/catch2/lib/*.so.*

python scripts/gpu_setup.py "$bundle" "${JOBS:-$(nproc)}"

rm -rf .whl
mv "$bundle" .whl
du -sh .whl
