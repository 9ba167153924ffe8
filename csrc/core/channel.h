// The collectives that ddpsync issues on a c10d::ProcessGroup. See Note [Messages].
#pragma once

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/message.h"
#include "core/pack.h"
#include "python.h"

namespace ddpsync {

// The backend gave up, or a message did not arrive. The group cannot be used again.
struct CollectiveError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Sections {
  message::Kind kind;
  std::string_view text, pickle;
  at::TensorList tensors;
};

// A message on the host and on the device that the group sends from. For gloo they are one tensor.
// A sender's tensors that were on that device are in `wire` alone.
struct Message {
  at::Tensor host, wire;

  message::View view() const { return message::View(bytes_of(host)); }
};

// Each rank's message, on the host.
struct Messages {
  at::Tensor rows;

  int size() const { return rows.size(0); }
  int64_t stride() const { return rows.size(1); }
  message::View operator[](int rank) const {
    return message::View(bytes_of(rows) + rank * stride());
  }
};

// Runs `step` unless there is a `problem` already. An error becomes the problem, so that this rank
// can still take part in the collective and tell the others.
template <class Step>
void note_problem(std::string& problem, Step step) {
  try {
    if (problem.empty()) step();
  } catch (const std::exception& error) {
    problem = error.what();
  }
}

// One call on a group. It releases the GIL while it waits.
class Channel {
 public:
  static constexpr int64_t kBroadcastHeadBytes = 4096;

  // `group` is None for a single process, and `number` counts its calls. Messages travel on
  // `device`. There they wait for the caller's queued kernels only if `follows_caller`.
  Channel(py::handle group, at::Device device, uint64_t number, bool follows_caller = false);

  int rank() const { return group_ ? group_->getRank() : 0; }
  Message compose(const Sections& sections, int64_t head_bytes = kBroadcastHeadBytes) const;

  // The two sides of a broadcast.
  Message send(Message message) const;
  Message receive(int root) const;
  // Returns the root's `data` on every rank.
  std::string share(std::string_view data, int root) const;
  Messages all_gather(const Message& message, int64_t head_bytes) const;

 private:
  at::Tensor zeros(int64_t bytes) const;
  void broadcast(at::Tensor bytes, int root) const;
  at::Tensor gather_rows(at::Tensor bytes) const;
  template <class Start>
  void complete(Start start) const;

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const at::Device device_;
  const uint64_t number_;
  c10::OptionalStreamGuard side_stream_;
};

}  // namespace ddpsync
