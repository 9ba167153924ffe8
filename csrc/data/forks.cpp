#include "data/forks.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <map>

namespace ddpsync::forks {
namespace {

// Each child holds the write end of a pipe, which hangs up however that child ends.
struct Registry {
  std::recursive_mutex* mutex = new std::recursive_mutex;
  std::map<uint64_t, int> read_ends;  // by number of the fork; -1 if no pipe could be made
  uint64_t forks = 0;
  int64_t open_spans = 0;
  int write_end = -1;

  void forget_ended_children() {
    for (auto child = read_ends.begin(); child != read_ends.end();) {
      pollfd pipe{child->second, 0, 0};
      const bool ended = poll(&pipe, 1, 0) > 0;
      if (ended && !(pipe.revents & POLLNVAL)) close(child->second);
      child = ended ? read_ends.erase(child) : std::next(child);
    }
  }
};

Registry& registry();

void before_fork() {
  Registry& self = registry();
  self.mutex->lock();
  self.forget_ended_children();
  int ends[2] = {-1, -1};
  if (self.open_spans > 0) self.read_ends[self.forks] = pipe2(ends, O_CLOEXEC) == 0 ? ends[0] : -1;
  self.write_end = ends[1];
  ++self.forks;
}

void in_parent() {
  if (registry().write_end >= 0) close(registry().write_end);
  registry().mutex->unlock();
}

void in_child() {
  Registry& self = registry();
  for (const auto& [number, read_end] : self.read_ends) close(read_end);
  self.read_ends.clear();
  self.open_spans = 0;
  self.mutex = new std::recursive_mutex;  // the old one belongs to a thread of the parent
}

Registry& registry() {
  static Registry* instance = (pthread_atfork(before_fork, in_parent, in_child), new Registry);
  return *instance;
}

}  // namespace

std::recursive_mutex& mutex() {
  return *registry().mutex;
}

Span::Span() : process_(getpid()), first_fork_(registry().forks) {
  ++registry().open_spans;
}

void Span::end() {
  if (end_fork_ != UINT64_MAX || is_inherited()) return;
  end_fork_ = registry().forks;
  --registry().open_spans;
}

bool Span::is_inherited() const {
  return process_ != getpid();
}

bool Span::has_running_child() const {
  Registry& self = registry();
  if (self.read_ends.empty()) return false;
  self.forget_ended_children();
  const auto child = self.read_ends.lower_bound(first_fork_);
  return child != self.read_ends.end() && child->first < end_fork_;
}

}  // namespace ddpsync::forks
