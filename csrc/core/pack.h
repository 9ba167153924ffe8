// Copies many tensors at once into cycle-major memory. See Note [Cycle-major copy].
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include <optional>
#include <vector>

#include "copy/job.h"

namespace ddpsync {

// The leading `keep` entries of dimension `dim`.
struct Cut {
  int64_t dim, keep;
};

// Whether a tensor is fully described by its bytes, sizes and strides, on the CPU or a CUDA device.
bool is_plain(const at::Tensor& tensor);

// Whether no tracer, functorch transform or dispatch mode expects to see our operations.
bool may_bypass_dispatcher();

struct Layout {
  c10::DimVector sizes, strides;
  at::ScalarType dtype;

  int64_t bytes() const;
  // Sets the strides: row-major, except that the dimension of the cycles, if any, is outermost.
  void make_dense(std::optional<int64_t> cycle_dim);
};

// A tensor that is yet to be copied: a plain tensor or a stack of them, whole or cut.
struct Source {
  at::Tensor tensor;                // of a stack, only the shape, dtype and device count
  std::vector<at::Tensor> samples;  // of a stack
  std::optional<Cut> cut;

  // Cycle-major if it is cut. Otherwise a dense tensor keeps its strides, such as channels-last.
  Layout layout() const;
};

// Copies within one device that run together: over ATen's threads, or by the kernel.
class Copies {
 public:
  void add(const Source& source, const Layout& layout, std::byte* to);
  void add(const CopyJob& job) { jobs_.push_back(job); }
  void run(at::Device device);
  // For the cache: OpenMP's threads would hang a process that the user has forked.
  void run_on_this_thread() const;

 private:
  std::vector<CopyJob> jobs_;
};

// Whether `pack` can take a plain tensor from one device to the other.
bool can_pack(at::Device from, at::Device to);

// Returns one independent tensor a source, on `device` or else on the source's own.
std::vector<at::Tensor> pack(const std::vector<Source>& sources, std::optional<at::Device> device);

at::Tensor allocate(const Layout& layout, at::Device device);

// A tensor that starts `offset` bytes into `storage`.
at::Tensor tensor_over(c10::Storage storage, const Layout& layout, int64_t offset = 0);

inline std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

// A dense tensor's memory as a vector of bytes.
inline at::Tensor flat_bytes(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

// The room that `bytes` take in a buffer whose parts are aligned as torch's allocator aligns them.
inline int64_t aligned(int64_t bytes) {
  return (bytes + 63) / 64 * 64;
}

}  // namespace ddpsync
