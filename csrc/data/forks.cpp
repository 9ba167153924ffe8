#include "data/forks.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdint>
#include <list>
#include <map>

namespace ddpsync::forks {
namespace {

// A release that waits for the children of the forks from `first_fork` up to `end_fork`.
struct Resting {
  uint64_t first_fork, end_fork;
  std::function<void()> release;
};

// Each child holds the write end of a pipe, which hangs up however that child ends.
struct Registry {
  std::recursive_mutex* mutex = new std::recursive_mutex;
  std::map<uint64_t, int> read_ends;  // by number of the fork; -1 if no pipe could be made
  uint64_t forks = 0;
  int64_t holds = 0;
  int write_end = -1;
  std::list<Resting> resting;

  bool has_child(const Resting& each) const {
    const auto child = read_ends.lower_bound(each.first_fork);
    return child != read_ends.end() && child->first < each.end_fork;
  }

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
  if (self.holds > 0) self.read_ends[self.forks] = pipe2(ends, O_CLOEXEC) == 0 ? ends[0] : -1;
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
  self.resting.clear();
  self.holds = 0;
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

std::shared_ptr<std::byte> hold_for_children(std::byte* data, std::function<void()> release) {
  ++registry().holds;
  return {data, [process = getpid(), first_fork = registry().forks,
                 release = std::move(release)](std::byte*) {
            if (process != getpid()) return;
            const std::lock_guard lock(mutex());
            Registry& self = registry();
            --self.holds;
            if (first_fork == self.forks) return release();
            self.resting.push_back({first_fork, self.forks, release});
            release_what_children_held();
          }};
}

void release_what_children_held() {
  Registry& self = registry();
  if (self.resting.empty()) return;
  self.forget_ended_children();
  self.resting.remove_if([&](const Resting& each) {
    if (self.has_child(each)) return false;
    each.release();
    return true;
  });
}

}  // namespace ddpsync::forks
