#!/usr/bin/env bash
# Builds, tests, sanitises and times the CUDA back end on a GPU machine. It needs no network.
#
#   scripts/gpu.sh OUTPUT_DIRECTORY [build] [test] [sanitize] [bench]
#
# With no stage named, all four run. Each is stopped within 570 seconds, and writes STAGE.log.
# docs/cuda.md lists what the machine must have.
set -uo pipefail
mkdir -p "${1:?pass an output directory}"
results=$(realpath "$1")
shift
cd "$(dirname "$0")/.." || exit

export python=${PYTHON:-python3} site=$PWD/build/gpu-site results
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

require_gpu() {
  # Or every GPU test would skip, and the stage would pass.
  "$python" -c 'import sys, kgfast.ops.backends.cuda as c; sys.exit(c.get_cuda_unavailable_reason())'
}

stage_build() {
  rm -rf "$site"
  CUDAFLAGS=-lineinfo "$python" -m pip install --no-index --no-deps \
    --no-build-isolation --target "$site" --config-settings=cmake.define.KGFAST_CUDA=ON .
  "$python" -m kgfast info
}

stage_test() {
  require_gpu
  "$python" -m pytest -q -k cuda --durations=5
}

stage_sanitize() {
  require_gpu
  # Without torch's pool each tensor is its own allocation, so a stray access cannot hide. Graph
  # capture needs the pool, so those tests are left out.
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1 KGFAST_EXAMPLES=3
  local tool code failed=0
  for tool in memcheck racecheck synccheck; do
    code=0
    compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
      --kernel-name kns=block_kernel "$python" -m pytest -q -k cuda \
      tests/ops/test_{cross_entropy,ssme,ranking,optimizer,walks,skipgram,rwr,relational,propagation,translation}.py || code=$?
    [ $code = 0 ] || failed=1
    echo "$tool: exit status $code" >>"$results/summary.txt"
  done
  return $failed
}

stage_bench() {
  require_gpu
  nvidia-smi
  "$python" -m pytest -q bench/test_{epoch,ranking,cross_entropy,rwr,gpu}.py --device cuda \
    -k 'not chunked and not local' --benchmark-json "$results/bench.json"
}

export -f require_gpu stage_build stage_test stage_sanitize stage_bench
[ $# -gt 0 ] || set -- build test sanitize bench
status=0
for stage in "$@"; do
  timeout -s INT -k 20 550 bash -ec "stage_$stage" 2>&1 | tee "$results/$stage.log"
  code=$?
  echo "$stage: exit status $code" | tee -a "$results/summary.txt"
  [ $code = 0 ] || status=1
  [ $code = 0 ] || [ "$stage" != build ] || break
done
exit $status
