// The fault record of each device. It belongs to the module, not to torch's allocator, so that it
// outlives every CUDA graph and memory pool.
#include "cuda/platform.h"

namespace kgfast {

__device__ Index fault_words[3];

std::string why_no_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

std::uintptr_t fault_address(int device) {
  void* address = nullptr;
  check(cudaSetDevice(device));
  check(cudaGetSymbolAddress(&address, fault_words));
  return reinterpret_cast<std::uintptr_t>(address);
}

std::tuple<Index, Index, Index> take_faults(Launch launch) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  Index words[3];
  check(cudaSetDevice(launch.device));
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture));
  if (capture != cudaStreamCaptureStatusNone) return {};
  check(cudaMemcpyAsync(words, launch.faults.words, sizeof words, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  if (words[0] != 0) {
    check(cudaMemsetAsync(launch.faults.words, 0, sizeof words, stream));
    check(cudaStreamSynchronize(stream));
  }
  return {words[0], words[1], words[2]};
}

}  // namespace kgfast
