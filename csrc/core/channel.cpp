#include "core/channel.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include <thread>

#include "core/gpu.h"

namespace ddpsync {
namespace {

void require_arrival(bool has_arrived) {
  if (has_arrived) return;
  throw CollectiveError(
      "the collective ended without its message: it was aborted, or the ranks differ in their "
      "calls or their version of ddpsync");
}

// A broadcast's source receives nothing that could prove it was heard, but from torch 2.6 it can
// ask whether NCCL's watchdog has given up.
void require_no_verdict_of_watchdog([[maybe_unused]] c10d::Work& work) {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 206
  const auto verdict = work.getFutureResult();
  if (verdict->completed() && verdict->value().toInt() != int64_t(c10d::WorkResult::SUCCESS))
    throw CollectiveError("the collective timed out or failed, and was aborted");
#endif
}

at::Tensor host_bytes(int64_t size, at::Device wire) {
  if (wire.is_cpu()) return at::detail::empty_cpu({size}, at::kByte);
  return at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(true));
}

py::list all_gather_bytes(std::string_view data, int64_t usual_bytes, py::handle group,
                          at::Device device, uint64_t number) {
  const Channel channel(group, device, number);
  const int64_t head_bytes = aligned(sizeof(message::Header) + usual_bytes);
  const Message ours = channel.compose({message::Kind::kValues, {}, data, {}}, head_bytes);
  const Messages messages = channel.all_gather(ours, head_bytes);
  py::list received;
  for (int rank = 0; rank < messages.size(); ++rank)
    received.append(py::bytes(messages[rank].pickle()));
  return received;
}

py::bytes first_ranks_bytes(std::string_view data, py::handle group, at::Device device,
                            uint64_t number) {
  return Channel(group, device, number).share(data, 0);
}

}  // namespace

Channel::Channel(py::handle group, at::Device device, uint64_t number, bool follows_caller)
    : device_(device), number_(number) {
  if (!group.is_none()) group_ = group.cast<c10::intrusive_ptr<c10d::ProcessGroup>>();
  if (device.is_cuda() && !follows_caller)
    side_stream_.reset_stream(gpu::side_stream(device, gpu::Purpose::kMessages));
}

Message Channel::compose(const Sections& sections, int64_t head_bytes) const {
  int64_t tensor_bytes = 0;
  for (const at::Tensor& tensor : sections.tensors) tensor_bytes += tensor.nbytes();
  const message::Header header = message::make_header(sections.kind, number_, sections.text.size(),
                                                      sections.pickle.size(), tensor_bytes);
  const at::Tensor host = host_bytes(std::max(head_bytes, header.bytes()), device_);
  std::byte* bytes = bytes_of(host);
  std::memcpy(bytes, &header, sizeof header);
  sections.text.copy(reinterpret_cast<char*>(bytes) + header.text_offset(), header.text_bytes);
  sections.pickle.copy(reinterpret_cast<char*>(bytes) + header.pickle_offset(),
                       header.pickle_bytes);

  // Tensors that are already on the group's GPU join the message there, with no trip to the host.
  std::vector<std::pair<int64_t, at::Tensor>> on_gpu;
  int64_t offset = header.tensor_offset();
  for (at::Tensor tensor : sections.tensors) {
    if (!is_plain(tensor)) tensor = tensor.detach().resolve_conj().resolve_neg();
    tensor = tensor.contiguous();
    const int64_t size = tensor.nbytes();
    if (tensor.is_cpu() && is_plain(tensor)) {
      std::copy_n(bytes_of(tensor), size, bytes + offset);
    } else if (!device_.is_cpu() && tensor.device() == device_) {
      on_gpu.emplace_back(offset, flat_bytes(tensor));
    } else {
      host.narrow(0, offset, size).copy_(flat_bytes(tensor));
    }
    offset += size;
  }
  std::fill(bytes + offset, bytes + host.numel(), std::byte{0});
  if (on_gpu.empty()) {
    const uint64_t checksum = -message::View(bytes).sum();
    std::memcpy(bytes + offsetof(message::Header, checksum), &checksum, sizeof checksum);
  }
  if (device_.is_cpu()) return {host, host};
  const at::Tensor wire = host.to(device_, at::kByte, /*non_blocking=*/true);
  if (!on_gpu.empty()) {
    for (const auto& [at, data] : on_gpu) wire.narrow(0, at, data.numel()).copy_(data);
    const at::Tensor words = wire.view(at::kLong);
    words[offsetof(message::Header, checksum) / sizeof(int64_t)].sub_(words.sum());
  }
  return {host, wire};
}

Message Channel::send(Message message) const {
  if (!group_) return message;
  const py::gil_scoped_release unlocked;
  if (message.wire.numel() == kBroadcastHeadBytes) {
    broadcast(message.wire, rank());
  } else {
    broadcast(message.wire.slice(0, 0, kBroadcastHeadBytes), rank());
    broadcast(message.wire.slice(0, kBroadcastHeadBytes), rank());
  }
  return message;
}

Message Channel::receive(int root) const {
  const py::gil_scoped_release unlocked;
  at::Tensor wire = zeros(kBroadcastHeadBytes);
  broadcast(wire, root);
  Message message{wire.is_cpu() ? wire : wire.cpu(), wire};
  require_arrival(message.view().has_header_of(number_));
  if (const int64_t rest_bytes = message.view().header.bytes() - wire.numel(); rest_bytes > 0) {
    const at::Tensor rest = zeros(rest_bytes);
    broadcast(rest, root);
    wire = at::cat({wire, rest});
    message = {wire.cpu(), wire};
  }
  require_arrival(message.view().sum() == 0);
  return message;
}

std::string Channel::share(std::string_view data, int root) const {
  const Message message =
      rank() == root ? send(compose({message::Kind::kValues, {}, data, {}})) : receive(root);
  return std::string(message.view().pickle());
}

Messages Channel::all_gather(const Message& message, int64_t head_bytes) const {
  if (!group_) return {message.host.unsqueeze(0)};
  const py::gil_scoped_release unlocked;
  const bool fits = message.wire.numel() == head_bytes;
  Messages all{gather_rows(fits ? message.wire : message.wire.slice(0, 0, head_bytes))};
  int64_t longest = 0;
  for (int rank = 0; rank < all.size(); ++rank) {
    require_arrival(all[rank].has_header_of(number_));
    longest = std::max(longest, all[rank].header.bytes());
  }
  if (longest > head_bytes) {
    const at::Tensor padding = zeros(longest - message.wire.numel());
    const at::Tensor rests = gather_rows(at::cat({message.wire.slice(0, head_bytes), padding}));
    all.rows = at::cat({all.rows, rests}, 1);
  }
  for (int rank = 0; rank < all.size(); ++rank) require_arrival(all[rank].sum() == 0);
  return all;
}

// Fresh memory could hold a message that another group sent under the same number.
at::Tensor Channel::zeros(int64_t bytes) const {
  if (!device_.is_cpu()) return at::zeros({bytes}, at::TensorOptions(at::kByte).device(device_));
  at::Tensor blank = host_bytes(bytes, device_);
  std::fill_n(bytes_of(blank), bytes, std::byte{0});
  return blank;
}

template <class Start>
void Channel::complete(Start start) const {
  try {
    const auto work = start();
    work->wait();
    if (device_.is_cpu()) return;
    // NCCL's wait only orders the streams. Asking for completion is what notes an error.
    while (!work->isCompleted()) std::this_thread::yield();
    if (work->exception()) std::rethrow_exception(work->exception());
    if (group_->getBackendType() == c10d::ProcessGroup::NCCL) require_no_verdict_of_watchdog(*work);
  } catch (const c10::Error& error) {
    throw CollectiveError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw CollectiveError(error.what());
  }
}

void Channel::broadcast(at::Tensor bytes, int root) const {
  std::vector<at::Tensor> tensors{std::move(bytes)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  complete([&] { return group_->broadcast(tensors, options); });
}

// On the host the views bypass the dispatcher, which would cost as much as the rest of the call.
at::Tensor Channel::gather_rows(at::Tensor bytes) const {
  const int64_t ranks = group_->getSize(), width = bytes.numel();
  at::Tensor all = zeros(ranks * width);
  if (device_.is_cpu()) {
    const Layout row{{width}, {1}, at::kByte};
    std::vector<at::Tensor> inputs{bytes};
    std::vector<std::vector<at::Tensor>> outputs(1);  // MPI takes only a list
    for (int64_t rank = 0; rank < ranks; ++rank)
      outputs[0].push_back(tensor_over(all.storage(), row, rank * width));
    complete([&] { return group_->allgather(outputs, inputs); });
    return tensor_over(all.storage(), {{ranks, width}, {width, 1}, at::kByte});
  }
  // Given a list, NCCL would copy each row out of a buffer of its own.
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 213
  complete([&] { return group_->all_gather_single(all, bytes); });
#else
  complete([&] { return group_->_allgather_base(all, bytes); });
#endif
  return all.cpu().view({ranks, width});
}

void bind_channel(py::module_& module) {
  using namespace py::literals;
  py::register_local_exception<CollectiveError>(module, "CollectiveError");
  module.def("all_gather_bytes", &all_gather_bytes, "data"_a, "usual_bytes"_a, "group"_a,
             "device"_a, "number"_a);
  module.def("first_ranks_bytes", &first_ranks_bytes, "data"_a, "group"_a, "device"_a, "number"_a);
}

}  // namespace ddpsync
