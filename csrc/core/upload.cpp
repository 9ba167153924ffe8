#include "core/upload.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <list>
#include <mutex>

#include "core/gpu.h"

namespace ddpsync {
namespace {

// The host packs a smaller leaf in less time than it takes to start a copy.
constexpr int64_t kSmallestStretch = 64 << 10;
// The bus outruns a pack on the host, even with all 21 cycles of a leaf of which one is kept.
constexpr int64_t kMostBytesPerKeptByte = 32;

// Of a pinned leaf, what lies between its first and its last kept byte.
struct Stretch {
  at::Tensor bytes;
  Layout layout;
};

std::optional<Stretch> pinned_stretch(const Source& source) {
  const at::Tensor& tensor = source.tensor;
  Layout layout{c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
                tensor.scalar_type()};
  if (source.cut) layout.sizes[source.cut->dim] = source.cut->keep;
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (layout.sizes[dim] - 1) * layout.strides[dim];
  const int64_t bytes = (last + 1) * tensor.element_size();
  if (!source.samples.empty() || bytes < kSmallestStretch ||
      bytes > kMostBytesPerKeptByte * layout.bytes() || !tensor.is_pinned()) {
    return std::nullopt;
  }
  return Stretch{at::from_blob(bytes_of(tensor), {bytes}, at::kByte), std::move(layout)};
}

// The buffers that hold a GPU's memory until the callers' streams get to them. A host that runs
// ahead would add one a step, so beyond a few, its batches wait in pinned memory instead.
class Backlog {
 public:
  // Never destroyed: its events must not outlive CUDA.
  static Backlog& of(at::Device device) {
    static auto* const backlogs = new Backlog[std::numeric_limits<c10::DeviceIndex>::max()];
    return backlogs[device.index()];
  }

  // So it holds at most three times the largest upload.
  bool has_room_for(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    buffers_.remove_if([](const Buffer& buffer) { return buffer.unpacked.query(); });
    int64_t held = 0;
    for (const Buffer& buffer : buffers_) held += buffer.bytes;
    return buffers_.size() < 2 || held <= 2 * bytes;
  }

  void add(int64_t bytes, c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    buffers_.push_back({bytes, c10::Event(stream.device_type())});
    buffers_.back().unpacked.record(stream);
  }

 private:
  struct Buffer {
    int64_t bytes;
    c10::Event unpacked;
  };

  std::mutex mutex_;
  std::list<Buffer> buffers_;
};

// Where each source goes in the buffer: first the pinned leaves, then those that the host packs.
struct Arrangement {
  std::vector<Upload::Part> parts;
  std::vector<at::Tensor> stretches;
  std::vector<size_t> packed_on_host;
  int64_t pinned_bytes = 0, bytes = 0;

  Arrangement(const std::vector<Source>& sources, bool reads_pinned_leaves)
      : parts(sources.size()) {
    for (size_t i = 0; i < sources.size(); ++i) {
      if (auto stretch = reads_pinned_leaves ? pinned_stretch(sources[i]) : std::nullopt) {
        parts[i] = {pinned_bytes, std::move(stretch->layout), sources[i].cut};
        pinned_bytes += aligned(stretches.emplace_back(std::move(stretch->bytes)).numel());
      } else {
        packed_on_host.push_back(i);
      }
    }
    bytes = pinned_bytes;
    for (const size_t i : packed_on_host) {
      parts[i] = {bytes, sources[i].layout(), {}};
      bytes += aligned(parts[i].layout.bytes());
    }
  }

  // Adds the last stretch.
  void pack_on_host(const std::vector<Source>& sources) {
    const at::Tensor& staging = stretches.emplace_back(
        at::empty({bytes - pinned_bytes}, at::TensorOptions(at::kByte).pinned_memory(true)));
    Copies copies;
    for (const size_t i : packed_on_host)
      copies.add(sources[i], parts[i].layout, bytes_of(staging) + (parts[i].offset - pinned_bytes));
    copies.run(at::kCPU);
  }
};

}  // namespace

Upload::Upload(const std::vector<at::Tensor>& stretches, at::Device device, bool overlaps)
    : device_(device) {
  const c10::StreamGuard on_stream(overlaps ? gpu::side_stream(device, gpu::Purpose::kUploads)
                                            : gpu::current_stream(device));
  int64_t bytes = 0;
  for (const at::Tensor& stretch : stretches) bytes += aligned(stretch.numel());
  buffer_ = at::empty({bytes}, at::TensorOptions(at::kByte).device(device));
  int64_t offset = 0;
  for (const at::Tensor& stretch : stretches) {
    buffer_.narrow(0, offset, stretch.numel()).copy_(stretch, /*non_blocking=*/true);
    offset += aligned(stretch.numel());
  }
  if (!overlaps) return;
  copied_ = std::make_unique<c10::Event>(device.type());
  copied_->record(gpu::current_stream(device));
}

Upload::~Upload() {
  if (!copied_) return;
  try {
    const c10::DeviceGuard guard(device_);
    wait_for_copy();
  } catch (const c10::Error&) {  // in a forked child, or once CUDA has failed for good
    std::ignore = copied_.release();
  }
}

// The GPU must be current, or destroying the event would make a context on GPU 0.
void Upload::wait_for_copy() {
  copied_->synchronize();
  copied_.reset();
}

std::vector<at::Tensor> Upload::unpack(const std::vector<Part>& parts) {
  const at::Tensor buffer = std::move(buffer_);
  TORCH_CHECK(buffer.defined(), "an upload can be unpacked only once");
  std::vector<Source> sources;
  sources.reserve(parts.size());
  for (const Part& part : parts)
    sources.push_back({tensor_over(buffer.storage(), part.layout, part.offset), {}, part.cut});
  const c10::DeviceGuard on_device(device_);
  if (!copied_) return pack(sources, device_);
  copied_->block(gpu::current_stream(device_));
  gpu::record_use(buffer, gpu::current_stream(device_));
  std::vector<at::Tensor> results = pack(sources, device_);  // the host's part overlaps the copy
  wait_for_copy();
  return results;
}

std::vector<at::Tensor> upload(const std::vector<Source>& sources, at::Device device) {
  Backlog& backlog = Backlog::of(device);
  Arrangement arrangement(sources, /*reads_pinned_leaves=*/true);
  const bool overlaps = backlog.has_room_for(arrangement.bytes);
  if (!overlaps) arrangement = Arrangement(sources, /*reads_pinned_leaves=*/false);
  arrangement.pack_on_host(sources);
  std::vector<at::Tensor> results =
      Upload(arrangement.stretches, device, overlaps).unpack(arrangement.parts);
  if (overlaps) backlog.add(arrangement.bytes, gpu::current_stream(device));
  return results;
}

void wait_for_uploads(at::Device device) {
  gpu::side_stream(device, gpu::Purpose::kUploads).synchronize();
}

}  // namespace ddpsync
