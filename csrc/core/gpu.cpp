#include "core/gpu.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <unordered_map>

#ifdef DDPSYNC_CUDA
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

#include "copy/gpu_threads.h"
#endif

namespace ddpsync::gpu {
namespace {

// One a device, because torch's allocator reuses memory only within a stream.
c10::Stream side_stream(at::Device device) {
  static std::mutex mutex;
  static std::unordered_map<at::Device, c10::Stream> streams;
  const std::lock_guard lock(mutex);
  if (!streams.count(device)) {
    const c10::impl::VirtualGuardImpl backend(device.type());
    streams.emplace(device, backend.getStreamFromGlobalPool(device, /*isHighPriority=*/true));
  }
  return streams.at(device);
}

}  // namespace

void record_use(const at::Tensor& tensor, c10::Stream stream) {
  const c10::impl::VirtualGuardImpl backend(stream.device_type());
  backend.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

SideStream::SideStream(at::Device device)
    : callers_(c10::impl::VirtualGuardImpl(device.type()).getStream(device)),
      guard_(side_stream(device)) {}

void SideStream::wait() const {
  c10::Event done(callers_.device_type());
  done.record(guard_.current_stream());
  done.synchronize();
}

#ifdef DDPSYNC_CUDA

at::Allocator* allocator() {
  return c10::cuda::CUDACachingAllocator::get();
}

const std::byte* address_on_device(const std::byte* host) {
  return mapped_address(host);
}

void copy(const std::vector<CopyJob>& jobs, at::Device device) {
  const Launch launch = plan_launch(jobs);
  if (launch.blocks == 0) return;
  at::Tensor table;
  if (launch.tasks.size() > InlineTasks::kCapacity) {
    const int64_t bytes = launch.tasks.size() * sizeof(Task);
    table = at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    std::memcpy(table.data_ptr(), launch.tasks.data(), bytes);
    table = table.to(device, at::kByte, /*non_blocking=*/true);
  }
  launch_kernel(launch, table.defined() ? static_cast<const Task*>(table.data_ptr()) : nullptr,
                c10::cuda::getCurrentCUDAStream(device.index()).stream());
}

#else

constexpr char kNoKernel[] = "ddpsync was built without its CUDA kernel";

at::Allocator* allocator() {
  throw std::logic_error(kNoKernel);
}

const std::byte* address_on_device(const std::byte*) {
  throw std::logic_error(kNoKernel);
}

void copy(const std::vector<CopyJob>&, at::Device) {
  throw std::logic_error(kNoKernel);
}

#endif

}  // namespace ddpsync::gpu
