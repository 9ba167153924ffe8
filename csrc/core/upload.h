// Note [Upload]
// Every batch reaches a GPU in the same two moves.
//
//   1. The copy engine takes stretches of pinned memory to one buffer on the GPU, on a side stream.
//      That needs no SM, so it overlaps a running step without slowing it.
//   2. An ordinary pack cuts the tensors out of that buffer, on the caller's stream. The results
//      therefore belong to that stream, like those of any other operation.
//
// The host waits for the first move alone, after which the stretches may be reused. A stretch is a
// slab, a pinned leaf with all its cycles, or a buffer into which the host has packed other leaves.
#pragma once

#include <c10/core/Event.h>

#include <memory>

#include "core/pack.h"

namespace ddpsync {

class Upload {
 public:
  // A tensor in the buffer.
  struct Part {
    int64_t offset;
    Layout layout;
    std::optional<Cut> cut;
  };

  // Starts to copy vectors of bytes, each to the next aligned offset. Unless it `overlaps`, the
  // copy joins the caller's stream and nobody waits, so they must be of torch's pinned allocator.
  Upload(const std::vector<at::Tensor>& stretches, at::Device device, bool overlaps = true);
  ~Upload();
  Upload(const Upload&) = delete;

  // Returns an independent tensor for each part. Call it once.
  std::vector<at::Tensor> unpack(const std::vector<Part>& parts);

 private:
  void wait_for_copy();

  const at::Device device_;
  at::Tensor buffer_;
  std::unique_ptr<c10::Event> copied_;  // null unless a copy on the side stream is unfinished
};

// Takes host sources to the GPU, which must be current. It never waits for the caller's kernels.
std::vector<at::Tensor> upload(const std::vector<Source>& sources, at::Device device);

// Blocks the host until the copies on the side stream have ended.
void wait_for_uploads(at::Device device);

}  // namespace ddpsync
