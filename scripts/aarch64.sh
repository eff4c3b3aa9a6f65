#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm, and runs their tests under qemu with Arm's own builds
# of Python and torch. It needs Debian, g++-aarch64-linux-gnu, qemu-user, CMake and pip.
#
#   scripts/aarch64.sh [PYTEST_ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."

work=${KGFAST_ARM_DIRECTORY:-$PWD/build/aarch64}
root=$work/root site=$work/site python=$work/python

if [ ! -x "$python" ]; then
  # Debian's packages are only unpacked here, so nothing on this system changes.
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State="$work/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$work/apt"
    -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libgomp1 libstdc++6
  find "$work/apt/archives" -name '*.deb' -exec dpkg --extract {} "$root" ';'
  version=$(basename "$(readlink "$root/usr/bin/python3")")
  # Later releases of torch for Arm bring several gigabytes of CUDA with them.
  "${PYTHON:-python3}" -m pip install --quiet --target "$site" --only-binary :all: \
    --python-version "${version#python}" --platform=manylinux{_2_28,_2_27,_2_26,2014}_aarch64 \
    --no-deps torch==2.9.1
  "${PYTHON:-python3}" -m pip install --quiet --target "$site" --only-binary :all: \
    --python-version "${version#python}" --platform=manylinux{_2_28,_2_27,_2_26,2014}_aarch64 \
    filelock fsspec jinja2 networkx sympy typing-extensions \
    numpy scipy pyarrow safetensors rich psutil pydantic pybind11 pytest hypothesis
  printf '#!/bin/sh\nPYTHONPATH="%s" exec qemu-aarch64 -cpu cortex-a72 -L "%s" "%s" "$@"\n' \
    "$site" "$root" "$root/usr/bin/python3" >"$python"
  chmod +x "$python"
fi

# The script that starts Python runs here, so CMake may ask it as if it were native.
cmake -S . -B "$work/kernels" -DCMAKE_BUILD_TYPE=Release -DKGFAST_CUDA=OFF -DKGFAST_WERROR=ON \
  -DCMAKE_CROSSCOMPILING=OFF \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DPython_EXECUTABLE="$python" \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -Dpybind11_DIR="$site/pybind11/share/cmake/pybind11" >/dev/null
cmake --build "$work/kernels" --parallel "$(nproc)" >/dev/null
cmake --install "$work/kernels" --prefix "$site" >/dev/null

# torch.compile and the simulator would each need a compiler that runs on Arm.
[ $# -gt 0 ] || set -- tests/ops tests/nn/test_conve.py -k "baseline and not compile and not opcheck"
"$python" -m pytest -q "$@"
