#include "core/gpu.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#ifdef DDPSYNC_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "copy/gpu_threads.h"
#endif

namespace ddpsync::gpu {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Always the same one, because torch's allocator reuses memory only within a stream.
c10::Stream side_stream(at::Device device, Purpose purpose) {
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, Purpose>, c10::Stream> streams;
  const std::lock_guard lock(mutex);
  const std::pair key(device.index(), purpose);
  if (!streams.count(key)) {
    const c10::impl::VirtualGuardImpl backend(device.type());
    streams.emplace(key, backend.getStreamFromGlobalPool(device, /*isHighPriority=*/true));
  }
  return streams.at(key);
}

void record_use(const at::Tensor& tensor, c10::Stream stream) {
  const c10::impl::VirtualGuardImpl backend(stream.device_type());
  backend.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

#ifdef DDPSYNC_CUDA

at::Allocator* allocator() {
  return c10::cuda::CUDACachingAllocator::get();
}

void copy(const std::vector<CopyJob>& jobs, at::Device device) {
  for (const Launch& launch : plan_launches(jobs))
    launch_kernel(launch, c10::cuda::getCurrentCUDAStream(device.index()).stream());
}

#else

constexpr char kNoKernel[] = "ddpsync was built without its CUDA kernel";

at::Allocator* allocator() {
  throw std::logic_error(kNoKernel);
}

void copy(const std::vector<CopyJob>&, at::Device) {
  throw std::logic_error(kNoKernel);
}

#endif

}  // namespace ddpsync::gpu
