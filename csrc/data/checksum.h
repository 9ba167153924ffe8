// The checksum of a cache's files. It is a stored format, which docs/formats.md defines.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ddpsync {

// Fletcher's checksum with three sums, in 16 interleaved lanes. It needs only additions, so it
// keeps up with a read from the page cache, which a CRC does not.
class Checksum {
 public:
  static constexpr int kLanes = 16;
  static constexpr int64_t kRowBytes = kLanes * sizeof(uint32_t);

  // All calls but the last must bring whole rows.
  void add(const std::byte* data, int64_t bytes);
  uint64_t value() const;

 private:
  uint64_t sums_[3][kLanes] = {};
  uint64_t bytes_ = 0;
};

}  // namespace ddpsync
