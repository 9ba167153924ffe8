// Tracks which forked children are still running.
//
// A fork shares slabs instead of copying them, so a child would see a batch change once its parent
// had dropped it. A slab that was in use at a fork therefore rests until that child has ended.
#pragma once

#include <cstdint>
#include <mutex>

namespace ddpsync::forks {

// Guards all slab bookkeeping of this process, and is never held across a fork.
std::recursive_mutex& mutex();

// The span during which a batch is in use. Callers hold the mutex.
class Span {
 public:
  Span();
  ~Span() { end(); }
  Span(const Span&) = delete;

  void end();
  // Whether this process is itself a child that inherited the span.
  bool is_inherited() const;
  // Whether a child that was forked during the span is still running.
  bool has_running_child() const;

 private:
  int process_;
  uint64_t first_fork_, end_fork_ = UINT64_MAX;
};

}  // namespace ddpsync::forks
