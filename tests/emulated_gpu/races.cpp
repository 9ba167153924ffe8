// Finds work on two streams that shares memory with nothing to order it.
#include "state.h"

namespace emulator {
namespace {

constexpr size_t kRemembered = 8192;  // uses on each stream

struct Use {
  uintptr_t begin, end;
  Access access;
  uint64_t task;  // its number on its stream
  std::string name;
};

}  // namespace

void check_for_race(const void* address, size_t bytes, Access access) {
  static const bool is_on = setting("EMULATE_RACES", 1);
  static auto& history = *new std::map<Stream*, std::deque<Use>>;
  if (!is_on) return;
  const auto [stream, device, task] = running();
  const auto begin = reinterpret_cast<uintptr_t>(address);
  for (const auto& [other, uses] : history) {
    const uint64_t ordered = task->clock.contains(other) ? task->clock.at(other) : 0;
    for (auto use = uses.rbegin(); use != uses.rend() && use->task > ordered; ++use) {
      const bool overlaps = use->begin < begin + bytes && begin < use->end;
      if (overlaps && (access == kWrite || use->access == kWrite))
        die("race: " + task->name + " and " + use->name + " share memory, on unordered streams");
    }
  }
  std::deque<Use>& uses = history[stream];
  uses.push_back({begin, begin + bytes, access, task->clock.at(stream), task->name});
  if (uses.size() > kRemembered) uses.pop_front();
}

}  // namespace emulator
