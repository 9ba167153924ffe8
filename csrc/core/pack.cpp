#include "core/pack.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include "core/gpu.h"
#include "core/host_memory.h"
#include "core/upload.h"

namespace ddpsync {
namespace {

// The job that copies a plain tensor, if Note [Cycle-major copy] covers its strides.
std::optional<CopyJob> job_for(const at::Tensor& tensor, std::optional<Cut> cut, std::byte* to) {
  const int64_t width = tensor.element_size();
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  CopyJob job = plain_copy(bytes_of(tensor), to, width);
  job.readable = tensor.storage().nbytes() - tensor.storage_offset() * width;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    if (sizes[dim] == 1 || (cut && dim == cut->dim)) continue;
    const int64_t stride = strides[dim] * width;
    if (job.rows == 1 && stride == job.unit) {
      job.unit *= sizes[dim];
    } else if (job.rows == 1 || stride == job.rows * job.row_stride) {
      if (job.rows == 1) job.row_stride = stride;
      job.rows *= sizes[dim];
    } else {
      return std::nullopt;
    }
  }
  job.plane_stride = job.rows * job.unit;
  if (cut) {
    job.cycles = cut->keep;
    job.cycle_stride = strides[cut->dim] * width;
  }
  return job;
}

// The job that copies a whole source that is not a stack.
std::optional<CopyJob> job_for(const Source& source, std::byte* to) {
  const at::Tensor& tensor = source.tensor;
  if (!source.cut && tensor.is_non_overlapping_and_dense()) {
    return plain_copy(bytes_of(tensor), to, tensor.nbytes());
  }
  const std::optional<CopyJob> job = job_for(tensor, source.cut, to);
  const bool is_packed = job && job->rows == 1 && job->cycle_stride == job->unit;
  return is_packed ? plain_copy(job->from, to, job->bytes()) : job;
}

void copy_through_aten(const at::Tensor& tensor, std::optional<Cut> cut, std::byte* to,
                       at::IntArrayRef strides) {
  const at::Tensor kept = cut ? tensor.narrow(cut->dim, 0, cut->keep) : tensor;
  at::from_blob(to, kept.sizes(), strides, kept.options()).copy_(kept);
}

// Whether a CopyJob can run there.
bool runs_jobs(at::Device device) {
  return device.is_cpu() || (gpu::kHasKernel && device.is_cuda());
}

// Packs sources that lie on `device`.
std::vector<at::Tensor> pack_on(const std::vector<Source>& sources, at::Device device) {
  std::vector<at::Tensor> results;
  results.reserve(sources.size());
  Copies copies;
  for (const Source& source : sources) {
    const Layout layout = source.layout();
    copies.add(source, layout, bytes_of(results.emplace_back(allocate(layout, device))));
  }
  copies.run(device);
  return results;
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA,
                                        Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView});
  if ((tensor.key_set() | kPlain) != kPlain) return false;
  // FSDP and others free a tensor's storage and keep the tensor.
  if (tensor.numel() > 0 && tensor.storage().nbytes() == 0) return false;
  if (!tensor.unsafeGetTensorImpl()->autograd_meta()) return true;
  return !tensor.requires_grad() && !tensor._fw_grad(/*level=*/0).defined();
}

bool may_bypass_dispatcher() {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  return (included | c10::default_included_set) == c10::default_included_set;
}

int64_t Layout::bytes() const {
  return c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(dtype));
}

void Layout::make_dense(std::optional<int64_t> cycle_dim) {
  strides.resize(sizes.size());
  int64_t stride = 1;
  for (int64_t dim = static_cast<int64_t>(sizes.size()) - 1; dim >= 0; --dim) {
    if (dim == cycle_dim) continue;
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  if (cycle_dim) strides[*cycle_dim] = stride;
}

Layout Source::layout() const {
  Layout layout{c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
                tensor.scalar_type()};
  if (!cut && samples.empty() && tensor.is_non_overlapping_and_dense()) return layout;
  if (cut) layout.sizes[cut->dim] = cut->keep;
  layout.make_dense(cut ? std::optional(cut->dim) : std::nullopt);
  return layout;
}

void Copies::add(const Source& source, const Layout& layout, std::byte* to) {
  if (layout.bytes() == 0) return;
  if (source.samples.empty()) {
    const auto job = runs_jobs(source.tensor.device()) ? job_for(source, to) : std::nullopt;
    if (job) return add(*job);
    return copy_through_aten(source.tensor, source.cut, to, layout.strides);
  }
  const int64_t width = source.tensor.element_size();
  std::optional<Cut> cut = source.cut;
  if (cut) --cut->dim;  // a sample lacks the batch dimension
  for (int64_t i = 0; i < layout.sizes[0]; ++i, to += layout.strides[0] * width) {
    const bool cuts_samples = cut && cut->dim < 0;
    if (auto job = job_for(source.samples[i], cuts_samples ? std::nullopt : cut, to)) {
      if (cut) job->plane_stride = layout.strides[source.cut->dim] * width;
      add(*job);
    } else {
      copy_through_aten(source.samples[i], cuts_samples ? std::nullopt : cut, to,
                        at::IntArrayRef(layout.strides).slice(1));
    }
  }
}

void Copies::run(at::Device device) {
  if (jobs_.empty()) return;
  if (device.is_cuda()) return gpu::copy(jobs_, device);
  constexpr int64_t kBytesPerTask = 256 << 10;
  int64_t total = 0;
  for (const CopyJob& job : jobs_) total += job.bytes();
  for (CopyJob& job : jobs_) job.around_cache = total > kLargerThanCache;
  if (total < 4 * kBytesPerTask || at::get_num_threads() == 1) return run_on_this_thread();
  std::vector<CopyJob> pieces;
  for (const CopyJob& job : jobs_) split(job, kBytesPerTask, pieces);
  std::vector<int64_t> starts(pieces.size());
  for (size_t i = 1; i < pieces.size(); ++i) starts[i] = starts[i - 1] + pieces[i - 1].bytes();
  // Threads share out bytes, not pieces, as leaves differ in size by orders of magnitude.
  at::parallel_for(0, total, kBytesPerTask, [&](int64_t begin, int64_t end) {
    size_t i = std::lower_bound(starts.begin(), starts.end(), begin) - starts.begin();
    for (; i < pieces.size() && starts[i] < end; ++i) copy_on_cpu(pieces[i]);
  });
}

void Copies::run_on_this_thread() const {
  for (const CopyJob& job : jobs_) copy_on_cpu(job);
}

at::Tensor allocate(const Layout& layout, at::Device device) {
  if (!runs_jobs(device)) {
    return at::empty_strided(layout.sizes, layout.strides,
                             at::TensorOptions(layout.dtype).device(device));
  }
  // The dispatcher would cost more than the allocation. CUDA callers hold a device guard.
  const c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  at::Allocator* allocator = device.is_cpu() ? host_allocator() : gpu::allocator();
  return at::detail::empty_strided_generic(layout.sizes, layout.strides, allocator, keys,
                                           layout.dtype);
}

at::Tensor tensor_over(c10::Storage storage, const Layout& layout, int64_t offset) {
  const auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(layout.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides,
                                                      offset / tensor.element_size());
  return tensor;
}

bool can_pack(at::Device from, at::Device to) {
  if (to.is_cpu()) return from.is_cpu();
  return to.is_cuda() && (from.is_cpu() || from == to);
}

std::vector<at::Tensor> pack(const std::vector<Source>& sources, std::optional<at::Device> device) {
  std::vector<at::Tensor> results(sources.size());
  for (size_t first = 0; first < sources.size(); ++first) {
    if (results[first].defined()) continue;
    const at::Device from = sources[first].tensor.device();
    const at::Device to = device.value_or(from);
    std::vector<size_t> places;
    std::vector<Source> group;
    places.reserve(sources.size());
    group.reserve(sources.size());
    for (size_t i = first; i < sources.size(); ++i) {
      if (sources[i].tensor.device() != from) continue;
      places.push_back(i);
      group.push_back(sources[i]);
    }
    const c10::DeviceGuard guard(to);
    std::vector<at::Tensor> packed = from == to ? pack_on(group, to) : upload(group, to);
    for (size_t i = 0; i < places.size(); ++i) results[places[i]] = std::move(packed[i]);
  }
  if (!device || device->is_cpu()) size_host_reserve(results);
  return results;
}

}  // namespace ddpsync
