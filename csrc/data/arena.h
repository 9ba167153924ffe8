// Shared memory that carries batches from workers to their loader. Nothing here depends on torch.
//
// Note [Slabs]
// An arena is one memfd, which has no name, ignores the size of /dev/shm and vanishes with its last
// process. It starts with a table of slots, and each slot names a stretch of the file: a slab.
//
//   free --claim, in a worker--> busy --lease, in the loader--> busy --last user gone--> free
//
// Workers take whichever slab is free at the moment of writing, so there are only as many slabs as
// batches in flight. A batch that the user keeps is detached: its slot starts afresh, and each of
// its tensors returns its own pages to the system when it dies.
//
// Slabs stay within a budget. A worker is refused one unless that leaves room for another batch,
// since the batch that the step is waiting for is never refused.
//
// An arena outlasts its workers. If its slabs are to be pinned, each takes the size of the
// untrimmed batch and a margin, since a slab that grows has to be pinned again.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace ddpsync {

struct Mapping {
  Mapping(int fd, int64_t offset, int64_t size, bool populates = true);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  // May move `data`.
  void grow(int64_t new_size);
  // Whether a parent process made it. A forked child may lack the pages that its parent has pinned.
  bool is_inherited() const;

  std::byte* data;
  const int64_t offset;
  int64_t size;
  bool is_retired = false;  // no further batch will arrive in it
  bool is_pinned = false;   // if it still is when it dies, as at exit, it stays mapped

 private:
  const int process_;
};

class Lease;

// Keeps bytes of a slab from being reused. It may be dropped on any thread.
using Hold = std::shared_ptr<std::byte>;

class Arena {
 public:
  // The loader makes an arena for at most this many batches in flight. A worker that was not forked
  // takes over a descriptor of it.
  Arena(int64_t in_flight, bool is_pinned, int fd = -1);
  ~Arena();
  Arena(const Arena&) = delete;

  int fd() const { return fd_; }

  int64_t bytes() const;
  void set_budget(int64_t bytes);
  // The slab that the largest recent batch needed.
  int64_t largest_batch() const;

  // In a worker: takes a slot for `bytes`, of a batch that has `untrimmed` in all, if the budget
  // allows it or the batch is needed now. `abandon` undoes that.
  std::optional<int64_t> claim(int64_t bytes, int64_t untrimmed, bool is_needed);
  void abandon(int64_t slot);
  std::shared_ptr<Mapping> slab(int64_t slot);

  // In the loader: holds the whole slab that a worker has filled.
  std::shared_ptr<Lease> lease(int64_t slot);
  // In the loader, once a batch: detaches the batches that the user keeps, and frees slabs that
  // are far larger than any recent batch.
  void sweep();
  // In the loader: returns the first `count` slabs, and makes those that are missing with `size`
  // within the budget. Workers use no others while they are large enough and one is free.
  std::vector<std::shared_ptr<Mapping>> reserve(int64_t count, int64_t size);
  // In the loader, once a worker has ended: frees the slabs of its batches that never arrived.
  void reclaim(int worker_process);

 private:
  struct Table;
  Table& table() const;
  int64_t best_free_slot(int64_t bytes) const;
  void make_room(int64_t bytes);
  void grow(int64_t slot, int64_t bytes, int64_t untrimmed);
  void release_pages(int64_t slot);
  void release_oversized_slabs();

  const int64_t slots_;
  const bool is_pinned_;
  const int fd_;
  const int loader_process_;  // 0 in a worker that was not forked
  std::shared_ptr<Mapping> table_;
  std::vector<std::shared_ptr<Mapping>> slabs_;  // as this process has them mapped
  std::vector<std::shared_ptr<struct SlabUse>> uses_;
  std::array<int64_t, 64> recent_sizes_{};  // of batches
  size_t leases_ = 0;
};

class Lease {
 public:
  explicit Lease(std::shared_ptr<SlabUse> use);
  ~Lease();
  Lease(const Lease&) = delete;

  const std::shared_ptr<Mapping>& slab() const;
  // Holds a part of the slab, for as long as the result lives and beyond this lease.
  Hold hold(int64_t offset, int64_t size) const;

 private:
  std::shared_ptr<SlabUse> use_;
};

}  // namespace ddpsync
