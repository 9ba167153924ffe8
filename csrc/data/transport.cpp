// Moves a batch's tensors into a slab and out of it again. See Note [Slabs].
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/stl.h>

#include <unordered_map>

#include "core/cuts.h"
#include "core/gpu.h"
#include "data/arena.h"

namespace ddpsync {
namespace {

// Smaller tensors are copied out of their slab, so keeping a label or an index holds nothing back.
constexpr int64_t kSmallestShared = 64 << 10;

bool is_plain_on_host(py::handle value) {
  if (Py_TYPE(value.ptr()) != reinterpret_cast<PyTypeObject*>(THPVariableClass)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  return tensor.is_cpu() && is_plain(tensor);
}

// torch.stack, put off. None if the samples are not plain tensors of one shape and dtype.
py::object defer_stack(const py::sequence& samples) {
  Source stack;
  stack.samples.reserve(samples.size());
  for (const py::object sample : samples) {
    if (!is_plain_on_host(sample)) return py::none();
    const at::Tensor& tensor = stack.samples.emplace_back(THPVariable_Unpack(sample.ptr()));
    const at::Tensor& first = stack.samples.front();
    if (tensor.sizes() != first.sizes() || tensor.dtype() != first.dtype()) return py::none();
  }
  const at::Tensor& first = stack.samples.at(0);
  c10::DimVector sizes{static_cast<int64_t>(stack.samples.size())};
  sizes.append(first.sizes().begin(), first.sizes().end());
  stack.tensor = first.expand(sizes);
  return py::cast(Deferred{std::move(stack)});
}

// The layouts of a slab's tensors as bytes: for each its dtype, rank, sizes and strides.
py::bytes write_manifest(const Arrangement& arrangement) {
  std::vector<int64_t> words;
  for (const Layout& layout : arrangement.layouts) {
    words.push_back(static_cast<int64_t>(layout.dtype));
    words.push_back(layout.sizes.size());
    words.insert(words.end(), layout.sizes.begin(), layout.sizes.end());
    words.insert(words.end(), layout.strides.begin(), layout.strides.end());
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

Arrangement read_manifest(std::string_view manifest) {
  std::vector<int64_t> words(manifest.size() / sizeof(int64_t));
  manifest.copy(reinterpret_cast<char*>(words.data()), words.size() * sizeof(int64_t));
  Arrangement arrangement;
  for (auto word = words.begin(); word < words.end(); word += 2 + 2 * word[1]) {
    const auto sizes = word + 2, strides = sizes + word[1];
    arrangement.append({c10::DimVector(sizes, strides), c10::DimVector(strides, strides + word[1]),
                        static_cast<at::ScalarType>(word[0])});
  }
  return arrangement;
}

// Takes the tensors out of a batch while it is being pickled, wherever they are in it.
class Cargo {
 public:
  // A pickler's persistent_id: the tensor's number, or None for an object that is to be pickled.
  py::object take(py::handle value) {
    const Deferred* deferred = Deferred::from(value);
    if (PyObject* part = host_only_part(value)) left_on_host_ = part;
    if (!deferred && (!is_plain_on_host(value) || value.is(left_on_host_))) {
      has_other_tensors |= is_tensor(value);
      return py::none();
    }
    const auto [entry, is_new] = numbers_.emplace(value.ptr(), sources_.size());
    if (is_new) {
      taken_.append(value);  // so that no other object gets its address
      sources_.push_back(deferred ? deferred->source
                                  : Source{THPVariable_Unpack(value.ptr()), {}, {}});
    }
    return py::int_(entry->second);
  }

  // Stacks, trims and packs all of them in one pass. Returns the slot and the manifest.
  py::tuple load(Arena& arena) const {
    Arrangement arrangement;
    int64_t untrimmed = 0;
    for (const Source& source : sources_) {
      arrangement.append(source.layout());
      untrimmed += source.tensor.nbytes();
    }
    const int64_t slot = arena.claim(arrangement.bytes, untrimmed);
    try {
      const py::gil_scoped_release unlocked;
      arrangement.fill(sources_, arena.slab(slot)->data);
    } catch (...) {
      arena.abandon(slot);
      throw;
    }
    return py::make_tuple(slot, write_manifest(arrangement));
  }

  bool has_other_tensors = false;

 private:
  std::vector<Source> sources_;
  std::unordered_map<PyObject*, size_t> numbers_;
  py::list taken_;
  py::handle left_on_host_;
};

// Each tensor gets a storage of its own, as torch.save refuses several dtypes on one.
at::Tensor tensor_in_slab(const Lease& lease, int64_t offset, const Layout& layout) {
  auto* hold = new Hold(lease.hold(offset, layout.bytes()));
  at::DataPtr memory(
      hold->get(), hold, [](void* held) { delete static_cast<Hold*>(held); }, at::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), layout.bytes(), std::move(memory),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(layout.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides);
  return tensor;
}

std::vector<at::Tensor> open_on_host(const Lease& lease, std::string_view manifest) {
  const Arrangement arrangement = read_manifest(manifest);
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < arrangement.layouts.size(); ++i) {
    const Layout& layout = arrangement.layouts[i];
    const int64_t offset = arrangement.offsets[i];
    if (layout.bytes() >= kSmallestShared) {
      tensors.push_back(tensor_in_slab(lease, offset, layout));
    } else {
      tensors.push_back(allocate(layout, at::kCPU));
      std::copy_n(lease.slab()->data + offset, layout.bytes(), bytes_of(tensors.back()));
    }
  }
  return tensors;
}

// One transfer of the bytes in use, on the current stream, then one pass that splits them into
// tensors. The caller keeps the lease until that stream has got past them.
std::vector<at::Tensor> open_on_device(const Lease& lease, std::string_view manifest,
                                       at::Device device) {
  const Arrangement arrangement = read_manifest(manifest);
  const c10::DeviceGuard guard(device);
  const at::Tensor buffer = at::from_blob(lease.slab()->data, {arrangement.bytes}, at::kByte)
                                .to(device, at::kByte, /*non_blocking=*/true);
  const bool is_fused = can_pack(device, device);
  std::vector<at::Tensor> tensors;
  Copies copies;
  for (size_t i = 0; i < arrangement.layouts.size(); ++i) {
    const int64_t offset = arrangement.offsets[i], bytes = arrangement.layouts[i].bytes();
    const at::Tensor& tensor = tensors.emplace_back(allocate(arrangement.layouts[i], device));
    if (bytes == 0) continue;
    if (is_fused) {
      copies.add(plain_copy(bytes_of(buffer) + offset, bytes_of(tensor), bytes));
    } else {
      flat_bytes(tensor).copy_(buffer.narrow(0, offset, bytes));
    }
  }
  if (is_fused) copies.run(device);
  return tensors;
}

void record_on_current_stream(const std::vector<at::Tensor>& tensors, at::Device device) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  for (const at::Tensor& tensor : tensors) gpu::record_use(tensor, stream);
}

}  // namespace

void bind_transport(py::module_& module) {
  module.def("defer_stack", &defer_stack);
  module.def("record_on_current_stream", &record_on_current_stream);
  py::class_<Cargo>(module, "Cargo")
      .def(py::init())
      .def("take", &Cargo::take)
      .def("load", &Cargo::load)
      .def_readonly("has_other_tensors", &Cargo::has_other_tensors);
  py::class_<Mapping, std::shared_ptr<Mapping>>(module, "Slab")
      .def_property_readonly(
          "address", [](const Mapping& slab) { return reinterpret_cast<uintptr_t>(slab.data); })
      .def_readonly("size", &Mapping::size);
  py::class_<Lease, std::shared_ptr<Lease>>(module, "Lease")
      .def_property_readonly("slot", &Lease::slot)
      .def_property_readonly("slab", &Lease::slab)
      .def("open_on_host", &open_on_host)
      .def("open_on_device", &open_on_device);
  py::class_<Arena>(module, "Arena")
      .def(py::init<int64_t>())
      .def(py::init<int64_t, int>())
      .def_property_readonly("fd", &Arena::fd)
      .def("lease", &Arena::lease)
      .def("sweep", &Arena::sweep);
}

}  // namespace ddpsync
