#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "copy/job.h"

namespace ddpsync {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kCacheLine = 64;

template <class Word>
struct Simd {
  typedef Word Vector __attribute__((vector_size(kVectorBytes)));
  static constexpr int kLanes = kVectorBytes / sizeof(Word);

  // Joins the leading words of kRows rows.
  template <int kRows>
  static Vector load(const std::byte* from, int64_t stride) {
    using Part = std::conditional_t<kRows == 4, uint32_t, uint64_t>;
    typedef Part Parts __attribute__((vector_size(kVectorBytes)));
    Parts parts{};
    if (kRows == 1) std::memcpy(&parts, from, kVectorBytes);
    for (int row = 0; kRows > 1 && row < kRows; ++row) {
      Part part;
      std::memcpy(&part, from + row * stride, sizeof part);
      parts[row] = part;
    }
    return reinterpret_cast<Vector>(parts);
  }

  // Alternates the lanes of the low (kHalf 0) or high (1) halves of a and b.
  template <int kHalf, int... kLane>
  static Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Vector{kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes...});
#endif
  }

  // Reads `vectors` as kLanes rows of kCount words and leaves one column in each. A perfect
  // shuffle rotates a word's index by one bit, so log2(kLanes) of them swap row and column.
  template <int kCount>
  [[gnu::always_inline]] static inline void transpose(Vector (&vectors)[kCount]) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
      Vector shuffled[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        shuffled[2 * i] = zip<0>(vectors[i], vectors[i + kCount / 2], lanes);
        shuffled[2 * i + 1] = zip<1>(vectors[i], vectors[i + kCount / 2], lanes);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) vectors[i] = shuffled[i];
    }
  }
};

// Transposes the leading rows of a job whose cycles are adjacent words, kColumns cycles at a time,
// and returns how many rows it did. kDense says that a row holds exactly kColumns cycles.
template <class Word, int kColumns, bool kDense>
int64_t transpose_rows(const CopyJob job) {
  using Vector = typename Simd<Word>::Vector;
  constexpr int kLanes = Simd<Word>::kLanes;
  // A tile fills whole cache lines of each plane. Planes often lie a power of two apart, where
  // lines written piecemeal would evict each other.
  constexpr int kSteps = kCacheLine / kVectorBytes;
  constexpr int kTileRows = kSteps * kLanes;
  constexpr int64_t kPrefetchBytes = 8192;
  const int64_t stride = kDense ? kColumns * sizeof(Word) : job.row_stride;
  const int64_t row_bytes = (job.cycles + kColumns - 1) / kColumns * kColumns * sizeof(Word);
  if (job.readable < row_bytes) return 0;
  const int64_t safe_rows = std::min(job.rows, (job.readable - row_bytes) / stride + 1);

  const int64_t rows = safe_rows / kTileRows * kTileRows;
  // Many cycles go a few at a time over a block that stays in cache, as a CPU can follow only so
  // many streams of writes. Meanwhile the next block is fetched.
  const int64_t groups = (job.cycles + kColumns - 1) / kColumns;
  const int64_t block_rows =
      kTileRows *
      (kDense || groups == 1 ? 1 : std::max<int64_t>(kPrefetchBytes / (kTileRows * stride), 1));
  const int64_t ahead = std::max(kPrefetchBytes, block_rows * stride);
  const int64_t share = stride > 4 * kCacheLine ? 0
                        : kDense                ? kTileRows * stride
                                                : kTileRows * stride / groups;
  for (int64_t begin = 0; begin < rows; begin += block_rows) {
    const std::byte* next = job.from + begin * stride + ahead;
    for (int64_t first = 0; first < job.cycles; first += kColumns) {
      for (int64_t row = begin; row < std::min(begin + block_rows, rows);
           row += kTileRows, next += share) {
        for (int64_t at = 0; at < share; at += kCacheLine) __builtin_prefetch(next + at);
        const std::byte* tile = job.from + row * stride;
        Vector columns[kSteps][kColumns];
#pragma GCC unroll 4
        for (int step = 0; step < kSteps; ++step) {
          const std::byte* from = tile + step * kLanes * stride + first * sizeof(Word);
#pragma GCC unroll 16
          for (int i = 0; i < kColumns; ++i) {
            constexpr int kRows = kDense ? 1 : kLanes / kColumns;  // a vector's separate loads
            const int64_t at = i * (kDense ? kVectorBytes : kRows * stride);
            columns[step][i] = Simd<Word>::template load<kRows>(from + at, stride);
          }
          Simd<Word>::transpose(columns[step]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kColumns; ++i) {
          if (first + i >= job.cycles) break;
          std::byte* to = job.to + (first + i) * job.plane_stride + row * sizeof(Word);
          __builtin_prefetch(to + 2 * kCacheLine, /*write=*/1);
#pragma GCC unroll 4
          for (int step = 0; step < kSteps; ++step) {
            std::memcpy(to + step * kVectorBytes, &columns[step][i], kVectorBytes);
          }
        }
      }
    }
  }
  return rows;
}

// Copies run by run from `first_row` on. kUnit is the size of a run if it is known, or else 0.
template <int kUnit>
void copy_runs(const CopyJob job, int64_t first_row) {
  constexpr int64_t kTileBytes = 8192;  // read once from memory, then for each cycle from L1
  const int64_t unit = kUnit ? kUnit : job.unit;
  const int64_t tile_rows = std::max<int64_t>(kTileBytes / (unit * job.cycles), 1);
  for (int64_t begin = first_row; begin < job.rows; begin += tile_rows) {
    const int64_t end = std::min(begin + tile_rows, job.rows);
    for (int64_t cycle = 0; cycle < job.cycles; ++cycle) {
      const std::byte* from = job.from + cycle * job.cycle_stride;
      std::byte* to = job.to + cycle * job.plane_stride;
#pragma GCC unroll 4
      for (int64_t row = begin; row < end; ++row) {
        std::memcpy(to + row * unit, from + row * job.row_stride, unit);
      }
    }
  }
}

template <class Word>
void copy_words(const CopyJob& job) {
  constexpr int64_t kWord = sizeof(Word);
  constexpr int kLanes = Simd<Word>::kLanes;
  int64_t done = 0;
  if (job.cycle_stride == kWord && job.row_stride >= job.cycles * kWord) {
    if (job.row_stride == 2 * kWord) {
      done = transpose_rows<Word, 2, true>(job);
    } else if (job.row_stride == 4 * kWord) {
      done = transpose_rows<Word, 4, true>(job);
    } else if (job.cycles > 4) {
      done = transpose_rows<Word, kLanes, false>(job);
    } else if (job.cycles > 1) {
      done = transpose_rows<Word, std::min(kLanes, 4), false>(job);
    }
  }
  copy_runs<kWord>(job, done);
}

}  // namespace

void copy_on_cpu(const CopyJob& job) {
  if (job.bytes() == 0) return;
  switch (job.unit) {
    case 1:
      return copy_words<uint8_t>(job);
    case 2:
      return copy_words<uint16_t>(job);
    case 4:
      return copy_words<uint32_t>(job);
    case 8:
      return copy_words<uint64_t>(job);
    case 12:
      return copy_runs<12>(job, 0);
    case 16:
      return copy_runs<16>(job, 0);
    default:
      return copy_runs<0>(job, 0);
  }
}

void split(const CopyJob& job, int64_t limit, std::vector<CopyJob>& pieces) {
  const bool by_rows = job.rows > 1;
  const int64_t length = by_rows ? job.rows : job.unit;
  if (job.bytes() <= limit || length == 1) return pieces.push_back(job);
  const int64_t half = length / 2;
  const int64_t skipped = by_rows ? half * job.row_stride : half;
  CopyJob head = job, tail = job;
  (by_rows ? head.rows : head.unit) = half;
  (by_rows ? tail.rows : tail.unit) = length - half;
  tail.from += skipped;
  tail.readable -= skipped;
  tail.to += by_rows ? half * job.unit : half;
  split(head, limit, pieces);
  split(tail, limit, pieces);
}

}  // namespace ddpsync
