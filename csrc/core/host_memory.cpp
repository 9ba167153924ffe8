#include "core/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "error.h"

namespace ddpsync {
namespace {

class ReusingAllocator final : public at::Allocator {
 public:
  // Never destroyed: tensors may outlive static destructors.
  static ReusingAllocator& instance() {
    static auto* allocator = new ReusingAllocator;
    return *allocator;
  }

  at::DataPtr allocate(size_t size) override {
    if (size < kSmallest) return c10::GetCPUAllocator()->allocate(size);
    auto block = std::make_unique<Block>(take(size));
    void* data = block->data;
    return {data, block.release(), &give_back, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

  void record_pack(size_t bytes) {
    const std::lock_guard lock(mutex_);
    recent_packs_[packs_++ % recent_packs_.size()] = bytes;
    limit_ = 2 * *std::max_element(recent_packs_.begin(), recent_packs_.end());
    evict();
  }

 private:
  static constexpr size_t kSmallest = 64 << 10;
  static constexpr size_t kMostOversize = 2;

  struct Block {
    void* data;
    size_t size;
  };

  ReusingAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  Block take(size_t size) {
    {
      const std::lock_guard lock(mutex_);
      const auto best = by_size_.lower_bound(size);
      if (best != by_size_.end() && best->first <= kMostOversize * size) return remove(best);
    }
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      fail("out of memory for a packed tensor of ", size, " bytes. Keep fewer or smaller batches.");
    }
    madvise(data, size, MADV_HUGEPAGE);
    return {data, size};
  }

  static void give_back(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    ReusingAllocator& self = instance();
    const std::lock_guard lock(self.mutex_);
    self.by_size_.emplace(block->size, self.by_age_.insert(self.by_age_.end(), *block));
    self.idle_ += block->size;
    self.evict();
  }

  void evict() {
    while (idle_ > limit_) {
      // Equal keys keep their order of insertion, so the first of this size is the oldest.
      const Block block = remove(by_size_.lower_bound(by_age_.front().size));
      munmap(block.data, block.size);
    }
  }

  using BySize = std::multimap<size_t, std::list<Block>::iterator>;

  Block remove(BySize::iterator entry) {
    const Block block = *entry->second;
    by_age_.erase(entry->second);
    by_size_.erase(entry);
    idle_ -= block.size;
    return block;
  }

  std::mutex mutex_;
  std::list<Block> by_age_;
  BySize by_size_;
  std::array<size_t, 32> recent_packs_{};
  size_t packs_ = 0, idle_ = 0, limit_ = 0;
};

}  // namespace

at::Allocator* host_allocator() {
  return &ReusingAllocator::instance();
}

void size_host_reserve(size_t bytes) {
  ReusingAllocator::instance().record_pack(bytes);
}

void size_host_reserve(const std::vector<at::Tensor>& packed) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : packed) bytes += tensor.is_cpu() ? tensor.nbytes() : 0;
  size_host_reserve(bytes);
}

}  // namespace ddpsync
