// Tracks which forked children are still running.
//
// A fork shares slabs instead of copying them, so a child would see a tensor change once its parent
// had dropped it. Memory that was in use at a fork therefore rests until that child has ended.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>

namespace ddpsync::forks {

// Guards all slab bookkeeping of this process, and is never held across a fork. Callers of the two
// functions below hold it.
std::recursive_mutex& mutex();

// `release` runs, under the mutex, once the result is gone and so are the children that were forked
// while it lived. It never runs in a child.
std::shared_ptr<std::byte> hold_for_children(std::byte* data, std::function<void()> release);

// Runs the releases that were waiting for children that have now ended.
void release_what_children_held();

}  // namespace ddpsync::forks
