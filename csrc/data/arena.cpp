#include "data/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <limits>
#include <tuple>
#include <utility>

#include "data/forks.h"
#include "error.h"

namespace ddpsync {
namespace {

// The user may hold this many whole batches, as for gradient accumulation, at full speed.
constexpr int64_t kMostHeld = 16;
// Part of a batch that outlives the rest by this many batches counts as kept.
constexpr int kKeptAfter = 2;
// A slab can grow in place to this many times its first batch, untrimmed. Room costs no memory.
constexpr int64_t kGrowthRoom = 4;

const int64_t kPage = sysconf(_SC_PAGESIZE);

int64_t whole_pages(int64_t bytes) {
  return (bytes + kPage - 1) / kPage * kPage;
}

// Batches of one shape still differ a little, by their properties and strings.
int64_t with_margin(int64_t bytes) {
  return whole_pages(bytes + bytes / 8 + (64 << 10));
}

[[noreturn]] void fail_for_memory(int64_t bytes) {
  fail("cannot get ", bytes, " bytes of shared memory for a batch (", std::strerror(errno),
       "). Lower num_workers, prefetch_factor or the batch size, keep fewer batches, or raise the "
       "limit (ulimit -n, -v or -f).");
}

// Reserves the pages now, so that a shortage is an error here and not a bus error later.
void commit(int fd, int64_t offset, int64_t bytes) {
  while (fallocate(fd, 0, offset, bytes) != 0) {
    if (errno != EINTR) fail_for_memory(bytes);
  }
}

// Keeps other processes from claiming or sizing slabs. The kernel drops it if its holder dies.
class FileLock {
 public:
  explicit FileLock(int fd) : fd_(fd) {
    while (lockf(fd, F_LOCK, 0) != 0) {
      if (errno != EINTR) fail("cannot lock the loader's shared memory: ", std::strerror(errno));
    }
  }
  ~FileLock() { std::ignore = lockf(fd_, F_ULOCK, 0); }
  FileLock(const FileLock&) = delete;

 private:
  const int fd_;
};

void retire(std::shared_ptr<Mapping>& slab) {
  if (slab) std::exchange(slab, nullptr)->is_retired = true;
}

constexpr int kFree = 0, kLoader = -1;

struct Slot {
  std::atomic<int> owner;  // kFree, kLoader or a worker's process
  std::atomic<int64_t> size, room;
  int64_t offset;
  int64_t wanted;  // the size that its latest batch asks for

  bool take(int new_owner) {
    int free = kFree;
    return owner.compare_exchange_strong(free, new_owner);
  }

  void reset() {
    size = 0;
    room = 0;
  }
};

}  // namespace

struct Arena::Table {
  std::atomic<int64_t> end;   // of the last slab's room
  std::atomic<int64_t> used;  // the slots after these have never been touched
  std::atomic<int64_t> budget, largest_batch;

  Slot& operator[](int64_t slot) { return reinterpret_cast<Slot*>(this + 1)[slot]; }

  int64_t bytes(bool only_busy) {
    int64_t sum = 0;
    for (int64_t slot = 0; slot < used; ++slot) {
      if (!only_busy || (*this)[slot].owner != kFree) sum += (*this)[slot].size;
    }
    return sum;
  }
};

// One batch's stay in a slab.
struct SlabUse {
  std::shared_ptr<Mapping> table, slab;
  Slot* slot;  // null once it is given back or detached
  int64_t slot_index;
  int users = 1;                                  // the lease and its holds
  std::vector<std::pair<int64_t, int64_t>> held;  // offset and end, in order
  bool is_leased = true, has_lost_part = false;
  int sweeps_since_loss = 0;

  // Frees whatever nobody can see any more.
  void settle() {
    if (!slab || slab->is_inherited() || (slot && users > 0)) return;
    if (slot) {
      std::exchange(slot, nullptr)->owner = kFree;
    } else if (!is_leased) {
      int64_t gap = 0;
      for (const auto& [offset, end] : held) release(std::exchange(gap, end), offset);
      release(gap, slab->size);
    }
    if (users == 0) slab.reset();
  }

  void detach() {
    slot->reset();
    std::exchange(slot, nullptr)->owner = kFree;
    settle();
  }

  void release(int64_t begin, int64_t end) const {
    begin = whole_pages(begin);
    end -= end % kPage;
    if (begin < end) madvise(slab->data + begin, end - begin, MADV_REMOVE);
  }
};

Mapping::Mapping(int fd, int64_t offset, int64_t size, bool populates)
    : offset(offset), size(size), process_(getpid()) {
  const int flags = MAP_SHARED | (populates ? MAP_POPULATE : 0);
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, offset);
  if (address == MAP_FAILED) fail_for_memory(size);
  data = static_cast<std::byte*>(address);
}

void Mapping::grow(int64_t new_size) {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ; kernels without it fault pages in later
  void* address = mremap(data, size, new_size, MREMAP_MAYMOVE);
  if (address == MAP_FAILED) fail_for_memory(new_size);
  data = static_cast<std::byte*>(address);
  madvise(data + size, new_size - size, kPopulateRead);
  size = new_size;
}

bool Mapping::is_inherited() const {
  return process_ != getpid();
}

Mapping::~Mapping() {
  if (!is_inherited() && !is_pinned) munmap(data, size);
}

Arena::Arena(int64_t in_flight, bool is_pinned, int fd)
    : slots_(2 * (in_flight + kMostHeld) + 8),
      is_pinned_(is_pinned),
      fd_(fd < 0 ? memfd_create("ddpsync", MFD_CLOEXEC) : fd),
      loader_process_(fd < 0 ? getpid() : 0),
      slabs_(slots_) {
  const int64_t bytes = whole_pages(sizeof(Table) + slots_ * sizeof(Slot));
  if (fd_ < 0) fail_for_memory(bytes);
  try {
    // Most loaders need few slots, so the table's other pages come only when they are touched.
    commit(fd_, 0, kPage);
    commit(fd_, bytes - kPage, kPage);
    table_ = std::make_shared<Mapping>(fd_, 0, bytes, /*populates=*/false);
  } catch (const Error&) {
    close(fd_);
    throw;
  }
  if (!loader_process_) return;
  table().end = bytes;
  table().budget = std::numeric_limits<int64_t>::max();
}

Arena::~Arena() {
  const std::lock_guard lock(forks::mutex());
  if (loader_process_ == getpid()) {
    forks::release_what_children_held();
    // A kept batch keeps the file alive, so all else in it has to go explicitly.
    for (const auto& use : uses_) {
      if (use->slot) use->detach();
    }
    for (int64_t slot = 0; slot < table().used; ++slot) release_pages(slot);
  }
  uses_.clear();
  close(fd_);
}

Arena::Table& Arena::table() const {
  return *reinterpret_cast<Table*>(table_->data);
}

int64_t Arena::bytes() const {
  return table().bytes(/*only_busy=*/false);
}

void Arena::set_budget(int64_t bytes) {
  table().budget = bytes;
}

int64_t Arena::largest_batch() const {
  return table().largest_batch;
}

// The smallest slab that fits, or else the one that has to grow least. Among equals, one that this
// process has mapped already.
int64_t Arena::best_free_slot(int64_t bytes) const {
  int64_t best = -1;
  std::tuple<bool, int64_t, bool> best_misfit;
  for (int64_t slot = 0; slot < std::min(table().used + 1, slots_); ++slot) {
    const int64_t size = table()[slot].size;
    const bool is_mapped = slabs_[slot] && !slabs_[slot]->is_inherited();
    const std::tuple misfit(size < bytes, std::abs(size - bytes), !is_mapped);
    if (table()[slot].owner == kFree && (best < 0 || misfit < best_misfit))
      best = slot, best_misfit = misfit;
  }
  if (best < 0) fail("all ", slots_, " slabs of the loader are busy. Please report this.");
  return best;
}

std::optional<int64_t> Arena::claim(int64_t bytes, int64_t untrimmed, bool is_needed) {
  bytes = whole_pages(std::max<int64_t>({bytes, is_pinned_ ? untrimmed : 0, 1}));
  const int64_t wanted = is_pinned_ ? with_margin(bytes) : bytes;
  const FileLock lock(fd_);
  while (true) {
    const int64_t best = best_free_slot(bytes);
    Slot& slot = table()[best];
    const int64_t size = slot.size < bytes ? wanted : slot.size.load();
    const int64_t for_next = std::max(wanted, largest_batch());
    if (!is_needed && table().bytes(/*only_busy=*/true) + size + for_next > table().budget)
      return std::nullopt;
    if (!slot.take(getpid())) continue;
    table().used = std::max(table().used.load(), best + 1);
    slot.wanted = wanted;
    try {
      if (slot.size < bytes) {
        make_room(wanted - slot.size);
        grow(best, wanted, untrimmed);
      }
    } catch (const Error&) {
      abandon(best);
      throw;
    }
    return best;
  }
}

void Arena::make_room(int64_t more) {
  int64_t excess = bytes() + more - table().budget;
  for (int64_t slot = 0; slot < table().used && excess > 0; ++slot) {
    if (!table()[slot].take(getpid())) continue;
    excess -= table()[slot].size;
    release_pages(slot);
    abandon(slot);
  }
}

void Arena::abandon(int64_t slot) {
  table()[slot].owner = kFree;
}

void Arena::grow(int64_t index, int64_t bytes, int64_t untrimmed) {
  Slot& slot = table()[index];
  if (bytes > slot.room) {
    release_pages(index);
    const int64_t room = kGrowthRoom * std::max(bytes, whole_pages(untrimmed));
    slot.offset = table().end.fetch_add(room);
    slot.room = room;
  }
  commit(fd_, slot.offset + slot.size, bytes - slot.size);
  slot.size = bytes;
}

std::vector<std::shared_ptr<Mapping>> Arena::reserve(int64_t count, int64_t size) {
  const FileLock lock(fd_);
  std::vector<std::shared_ptr<Mapping>> reserved;
  for (int64_t slot = 0; slot < std::min(count, slots_); ++slot) {
    if (table()[slot].size == 0) {
      if (bytes() + whole_pages(size) > table().budget) break;
      grow(slot, whole_pages(size), 0);
      table().used = std::max(table().used.load(), slot + 1);
    }
    reserved.push_back(slab(slot));
  }
  return reserved;
}

void Arena::reclaim(int worker_process) {
  for (int64_t slot = 0; slot < table().used; ++slot) {
    if (table()[slot].owner == worker_process) abandon(slot);
  }
}

void Arena::release_pages(int64_t index) {
  Slot& slot = table()[index];
  if (slot.size > 0)
    fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slot.offset, slot.size);
  slot.reset();
}

std::shared_ptr<Mapping> Arena::slab(int64_t index) {
  const std::lock_guard lock(forks::mutex());
  std::shared_ptr<Mapping>& mapping = slabs_.at(index);
  const Slot& slot = table()[index];
  const bool is_same_slab = mapping && mapping->offset == slot.offset && !mapping->is_inherited();
  if (is_same_slab && mapping->size == slot.size) return mapping;
  // Growing keeps the pages mapped, but a slab that the uploader has pinned must not move.
  if (is_same_slab && mapping.use_count() == 1) {
    mapping->grow(slot.size);
  } else {
    retire(mapping);
    mapping = std::make_shared<Mapping>(fd_, slot.offset, slot.size);
  }
  return mapping;
}

std::shared_ptr<Lease> Arena::lease(int64_t slot) {
  const std::lock_guard lock(forks::mutex());
  auto use = std::make_shared<SlabUse>();
  use->table = table_;
  use->slab = slab(slot);
  use->slot = &table()[slot];
  use->slot->owner = kLoader;
  use->slot_index = slot;
  uses_.push_back(use);
  recent_sizes_[leases_++ % recent_sizes_.size()] = use->slot->wanted;
  table().largest_batch = *std::max_element(recent_sizes_.begin(), recent_sizes_.end());
  return std::make_shared<Lease>(std::move(use));
}

void Arena::release_oversized_slabs() {
  const bool knows_sizes = leases_ >= recent_sizes_.size();
  for (int64_t slot = 0; slot < table().used; ++slot) {
    const int64_t size = table()[slot].size;
    if (size == 0) retire(slabs_[slot]);  // a worker has made room
    if (!knows_sizes || size <= 2 * largest_batch() || !table()[slot].take(kLoader)) continue;
    retire(slabs_[slot]);
    release_pages(slot);
    abandon(slot);
  }
}

void Arena::sweep() {
  const std::lock_guard lock(forks::mutex());
  forks::release_what_children_held();
  release_oversized_slabs();
  int64_t attached = std::count_if(uses_.begin(), uses_.end(),
                                   [](const auto& use) { return use->slot && !use->is_leased; });
  for (const auto& use : uses_) {
    if (!use->slot || use->is_leased) continue;
    use->sweeps_since_loss += use->has_lost_part;
    if (use->sweeps_since_loss > kKeptAfter || attached > kMostHeld) {
      retire(slabs_[use->slot_index]);
      use->detach();
      --attached;
    }
  }
  const auto is_done = [](const auto& use) { return !use->slot; };  // detached ones settle alone
  uses_.erase(std::remove_if(uses_.begin(), uses_.end(), is_done), uses_.end());
}

Lease::Lease(std::shared_ptr<SlabUse> use) : use_(std::move(use)) {}

Lease::~Lease() {
  const std::lock_guard lock(forks::mutex());
  use_->is_leased = false;
  --use_->users;
  use_->settle();
}

const std::shared_ptr<Mapping>& Lease::slab() const {
  return use_->slab;
}

Hold Lease::hold(int64_t offset, int64_t size) const {
  const std::lock_guard lock(forks::mutex());
  const std::pair range(offset, offset + size);
  auto& held = use_->held;
  held.insert(std::upper_bound(held.begin(), held.end(), range), range);
  ++use_->users;
  return forks::hold_for_children(use_->slab->data + offset, [use = use_, range] {
    use->held.erase(std::lower_bound(use->held.begin(), use->held.end(), range));
    use->has_lost_part = true;
    --use->users;
    use->settle();
  });
}

}  // namespace ddpsync
