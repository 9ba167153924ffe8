#include "data/checksum.h"

#include <cstring>

namespace ddpsync {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored words are little-endian");

#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void add_rows(uint64_t (*__restrict sums)[Checksum::kLanes], const std::byte* __restrict data,
              int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
    for (int lane = 0; lane < Checksum::kLanes; ++lane) {
      uint32_t word;
      std::memcpy(&word, data + row * Checksum::kRowBytes + lane * sizeof word, sizeof word);
      sums[2][lane] += sums[1][lane] += sums[0][lane] += word;
    }
  }
}

}  // namespace

void Checksum::add(const std::byte* data, int64_t bytes) {
  add_rows(sums_, data, bytes / kRowBytes);
  if (const int64_t rest = bytes % kRowBytes) {
    std::byte last[kRowBytes] = {};
    std::memcpy(last, data + bytes - rest, rest);
    add_rows(sums_, last, 1);
  }
  bytes_ += bytes;
}

uint64_t Checksum::value() const {
  uint64_t value = bytes_;
  for (const auto& lanes : sums_) {
    for (const uint64_t sum : lanes) {
      value = (value ^ sum) * 0x9e3779b97f4a7c15;
      value ^= value >> 32;
    }
  }
  return value;
}

}  // namespace ddpsync
