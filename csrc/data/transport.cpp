// Moves a batch's payload into a slab and out of it again. See Note [Slabs].
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/cuts.h"
#include "core/gpu.h"
#include "data/arena.h"
#include "data/payload.h"

namespace ddpsync {
namespace {

// Smaller pieces are copied out of their slab, so keeping a label or an index holds nothing back.
constexpr int64_t kSmallestShared = 64 << 10;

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

// Returns the slot that now holds the payload, and its manifest.
py::tuple load(Arena& arena, const Payload& payload) {
  const int64_t slot = arena.claim(payload.bytes, payload.untrimmed_bytes);
  try {
    const py::gil_scoped_release unlocked;
    payload.copies_to(arena.slab(slot)->data).run(at::kCPU);
  } catch (...) {
    arena.abandon(slot);
    throw;
  }
  return py::make_tuple(slot, py::bytes(payload.manifest()));
}

// Each tensor gets a storage of its own, as torch.save refuses several dtypes on one.
py::object piece_in_slab(const Lease& lease, const Piece& piece) {
  auto* hold = new Hold(lease.hold(piece.offset, piece.bytes));
  void (*let_go)(void*) = [](void* held) { delete static_cast<Hold*>(held); };
  if (piece.kind == Piece::Kind::kArray) {
    return piece.array_over(hold->get(), py::capsule(hold, let_go));
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), piece.bytes,
                       at::DataPtr(hold->get(), hold, let_go, at::kCPU), c10::GetCPUAllocator(),
                       /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(piece.layout().dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(piece.sizes, piece.strides);
  return wrap(std::move(tensor));
}

py::list open_on_host(const Lease& lease, std::string_view manifest) {
  py::list values;
  for (const Piece& piece : read_manifest(manifest)) {
    const bool is_shared = piece.bytes >= kSmallestShared && piece.kind != Piece::Kind::kBytes;
    values.append(is_shared ? piece_in_slab(lease, piece) : piece.copy_from(lease.slab()->data));
  }
  return values;
}

// One transfer of the tensors' bytes, on the current stream, then one pass that splits them up.
// The caller keeps the lease until that stream has got past them. Other pieces stay on the host.
py::list open_on_device(const Lease& lease, std::string_view manifest, at::Device device) {
  const Pieces pieces = read_manifest(manifest);
  int64_t end = 0;
  for (const Piece& piece : pieces) {
    if (piece.kind == Piece::Kind::kTensor) end = piece.offset + piece.bytes;
  }
  const c10::DeviceGuard guard(device);
  const at::Tensor buffer = at::from_blob(lease.slab()->data, {end}, at::kByte)
                                .to(device, at::kByte, /*non_blocking=*/true);
  const bool is_fused = can_pack(device, device);
  py::list values;
  Copies copies;
  for (const Piece& piece : pieces) {
    if (piece.kind != Piece::Kind::kTensor) {
      values.append(piece.copy_from(lease.slab()->data));
      continue;
    }
    at::Tensor tensor = allocate(piece.layout(), device);
    if (piece.bytes > 0 && is_fused) {
      copies.add(plain_copy(bytes_of(buffer) + piece.offset, bytes_of(tensor), piece.bytes));
    } else if (piece.bytes > 0) {
      flat_bytes(tensor).copy_(buffer.narrow(0, piece.offset, piece.bytes));
    }
    values.append(wrap(std::move(tensor)));
  }
  if (is_fused) copies.run(device);
  return values;
}

void record_on_current_stream(const py::list& values, at::Device device) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  for (const py::handle value : values) {
    if (is_tensor(value)) gpu::record_use(THPVariable_Unpack(value.ptr()), stream);
  }
}

}  // namespace

void bind_transport(py::module_& module) {
  module.def("defer_stack", &defer_stack);
  module.def("record_on_current_stream", &record_on_current_stream);
  py::class_<Mapping, std::shared_ptr<Mapping>>(module, "Slab")
      .def_property_readonly(
          "address", [](const Mapping& slab) { return reinterpret_cast<uintptr_t>(slab.data); })
      .def_readonly("size", &Mapping::size)
      .def_readonly("is_retired", &Mapping::is_retired);
  py::class_<Lease, std::shared_ptr<Lease>>(module, "Lease")
      .def_property_readonly("slab", &Lease::slab)
      .def("open_on_host", &open_on_host)
      .def("open_on_device", &open_on_device);
  py::class_<Arena>(module, "Arena")
      .def(py::init<int64_t>())
      .def(py::init<int64_t, int>())
      .def_property_readonly("fd", &Arena::fd)
      .def("load", &load)
      .def("lease", &Arena::lease)
      .def("sweep", &Arena::sweep);
}

}  // namespace ddpsync
