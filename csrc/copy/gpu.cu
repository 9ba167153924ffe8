#include <cuda_runtime.h>

#include "copy/gpu_threads.h"
#include "error.h"

namespace ddpsync::gpu {
namespace {

__global__ __launch_bounds__(kThreads) void ddpsync_pack(const Launch launch) {
  run_thread(launch, blockIdx.x, threadIdx.x);
}

}  // namespace

void launch_kernel(const Launch& launch, void* stream) {
  ddpsync_pack<<<launch.blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(launch);
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    fail("the pack kernel did not launch: ", cudaGetErrorString(status),
         ". If this GPU is newer than the nvcc that built ddpsync, reinstall with a newer one.");
  }
}

}  // namespace ddpsync::gpu
