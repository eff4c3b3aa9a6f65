#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer. It needs gcc.
#
#   scripts/sanitize.sh [PYTEST_ARGUMENTS]
#
# It builds the baseline level and one other: avx2, or what KGFAST_LEVEL names.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3} level=${KGFAST_LEVEL:-avx2} site=$PWD/build/sanitized
CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=undefined" \
  CMAKE_ARGS="-DKGFAST_CUDA=OFF -DKGFAST_LEVELS=$level" \
  "$python" -m pip install --quiet --no-deps --upgrade --target "$site" \
  --config-settings=cmake.build-type=None .

# Python is not built with the sanitizer, whose runtime must come first and see C++ exceptions.
runtimes="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
sanitized() { PYTHONPATH=$site LD_PRELOAD=$runtimes ASAN_OPTIONS=detect_leaks=0 "$python" "$@"; }

# Or the tests would pass without running a sanitised kernel.
KGFAST_ISA=$level sanitized - "$site" <<'END'
import importlib, sys
from kgfast.ops.backends.cpu import select_isa_level
path = importlib.import_module(f"_kgfast.{select_isa_level()}").__file__
if not path.startswith(sys.argv[1]):
    sys.exit(f"{path} hides the sanitised build. Install kgfast without -e.")
END

[ $# -gt 0 ] || set -- tests/ops tests/nn/test_conve.py -k "not simulator and not compiles"
sanitized -m pytest -q -s "$@"
