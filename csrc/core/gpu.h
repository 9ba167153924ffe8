// Connects the kernel in copy/ to torch's streams and allocator.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StreamGuard.h>

#include <vector>

#include "copy/job.h"

namespace ddpsync::gpu {

#ifdef DDPSYNC_CUDA
constexpr bool kHasKernel = true;
#else
constexpr bool kHasKernel = false;
#endif

// These three may be called only if kHasKernel.
at::Allocator* allocator();
// The address at which kernels can read pinned host memory, or null if it is not pinned.
const std::byte* address_on_device(const std::byte* host);
// One launch on the current stream, with no host wait. Each job's planes must be adjacent.
void copy(const std::vector<CopyJob>& jobs, at::Device device);

// Tells torch's allocator that `stream` uses the tensor's memory.
void record_use(const at::Tensor& tensor, c10::Stream stream);

// While it lives, work goes to a stream that does not wait for the caller's queued kernels.
class SideStream {
 public:
  explicit SideStream(at::Device device);

  // Prepares a tensor that was allocated here for use on the caller's stream.
  void hand_over(const at::Tensor& tensor) const { record_use(tensor, callers_); }
  // Blocks the host until the work queued here is done.
  void wait() const;

 private:
  c10::Stream callers_;
  c10::StreamGuard guard_;
};

}  // namespace ddpsync::gpu
