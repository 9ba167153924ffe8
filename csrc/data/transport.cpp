// Moves a batch's payload into a slab and out of it again. See Note [Slabs].
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include "core/cuts.h"
#include "core/host_memory.h"
#include "core/upload.h"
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

// Puts the payload in a slab, and its manifest and skeleton after it. Returns the slot and where
// those two lie, or None if the budget has no room yet.
py::object load(Arena& arena, const Payload& payload, std::string_view skeleton, bool is_needed) {
  const std::string manifest = payload.manifest();
  const int64_t middle = payload.bytes + manifest.size(), end = middle + skeleton.size();
  const auto slot = arena.claim(end, payload.untrimmed_bytes + end - payload.bytes, is_needed);
  if (!slot) return py::none();
  size_host_reserve(payload.untrimmed_bytes);  // the next batch is collated in this one's memory
  try {
    const py::gil_scoped_release unlocked;
    std::byte* data = arena.slab(*slot)->data;
    payload.copies_to(data).run(at::kCPU);
    manifest.copy(reinterpret_cast<char*>(data + payload.bytes), manifest.size());
    skeleton.copy(reinterpret_cast<char*>(data + middle), skeleton.size());
  } catch (...) {
    arena.abandon(*slot);
    throw;
  }
  return py::make_tuple(*slot, payload.bytes, middle, end);
}

py::bytes read_bytes(const Lease& lease, int64_t begin, int64_t end) {
  return {reinterpret_cast<const char*>(lease.slab()->data + begin),
          static_cast<size_t>(end - begin)};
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
  return wrap(tensor_over(std::move(storage), piece.layout()));
}

py::list open_on_host(const Lease& lease, std::string_view manifest) {
  py::list values;
  for (const Piece& piece : read_manifest(manifest)) {
    const bool is_shared = piece.bytes >= kSmallestShared && piece.kind != Piece::Kind::kBytes;
    values.append(is_shared ? piece_in_slab(lease, piece) : piece.copy_from(lease.slab()->data));
  }
  return values;
}

// A slab's tensors on their way to a GPU, in one transfer. Other pieces stay on the host.
class SlabUpload {
 public:
  SlabUpload(std::shared_ptr<Lease> lease, std::string_view manifest, at::Device device)
      : lease_(std::move(lease)), pieces_(read_manifest(manifest)), upload_({stretch()}, device) {}

  // Returns the pieces, ready for the current stream. Call it once.
  py::list open() {
    std::vector<Upload::Part> parts;
    for (const Piece& piece : pieces_) {
      if (piece.kind == Piece::Kind::kTensor) parts.push_back({piece.offset, piece.layout(), {}});
    }
    std::vector<at::Tensor> tensors;
    {
      const py::gil_scoped_release unlocked;
      tensors = upload_.unpack(parts);
    }
    py::list values;
    auto tensor = tensors.begin();
    for (const Piece& piece : pieces_) {
      values.append(piece.kind == Piece::Kind::kTensor ? wrap(std::move(*tensor++))
                                                       : piece.copy_from(lease_->slab()->data));
    }
    return values;
  }

 private:
  at::Tensor stretch() const {
    int64_t end = 0;
    for (const Piece& piece : pieces_) {
      if (piece.kind == Piece::Kind::kTensor) end = piece.offset + piece.bytes;
    }
    return at::from_blob(lease_->slab()->data, {end}, at::kByte);
  }

  const std::shared_ptr<Lease> lease_;  // outlives the upload, so no worker writes under it
  const Pieces pieces_;
  Upload upload_;
};

}  // namespace

void bind_transport(py::module_& module) {
  using namespace py::literals;
  module.def("defer_stack", &defer_stack, "samples"_a);
  module.def("wait_for_uploads", &wait_for_uploads, "device"_a);
  py::class_<Mapping, std::shared_ptr<Mapping>>(module, "Slab")
      .def_property_readonly(
          "address", [](const Mapping& slab) { return reinterpret_cast<uintptr_t>(slab.data); })
      .def_readonly("size", &Mapping::size)
      .def_readonly("is_retired", &Mapping::is_retired)
      .def_readwrite("is_pinned", &Mapping::is_pinned);
  py::class_<Lease, std::shared_ptr<Lease>>(module, "Lease")
      .def_property_readonly("slab", &Lease::slab)
      .def("read", &read_bytes, "begin"_a, "end"_a)
      .def("open_on_host", &open_on_host, "manifest"_a);
  py::class_<SlabUpload>(module, "SlabUpload")
      .def(py::init<std::shared_ptr<Lease>, std::string_view, at::Device>(), "lease"_a,
           "manifest"_a, "device"_a)
      .def("open", &SlabUpload::open);
  py::class_<Arena>(module, "Arena")
      .def(py::init<int64_t, bool, int>(), "in_flight"_a, "is_pinned"_a, "fd"_a = -1)
      .def_property_readonly("fd", &Arena::fd)
      .def_property_readonly("size", &Arena::bytes)
      .def_property_readonly("largest_batch", &Arena::largest_batch)
      .def("set_budget", &Arena::set_budget, "bytes"_a)
      .def("load", &load, "payload"_a, "skeleton"_a, "is_needed"_a)
      .def("lease", &Arena::lease, "slot"_a)
      .def("reserve", &Arena::reserve, "count"_a, "size"_a)
      .def("sweep", &Arena::sweep)
      .def("reclaim", &Arena::reclaim, "worker_process"_a);
}

}  // namespace ddpsync
