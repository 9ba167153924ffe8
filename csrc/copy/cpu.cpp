#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "copy/job.h"

namespace ddpsync {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 8192;
constexpr int kBlockTiles = 4;

// Writes a cache line. Going around the cache spares it from being read first.
template <class Vector>
[[gnu::always_inline]] inline void store_line(std::byte* to, const Vector (&line)[4],
                                              [[maybe_unused]] bool around_cache) {
#ifdef __SSE2__
  if (around_cache) {
    for (int i = 0; i < 4; ++i)
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, __m128i(line[i]));
    return;
  }
#endif
  __builtin_prefetch(to + (kBlockTiles + 2) * kCacheLine, /*write=*/1);
  for (int i = 0; i < 4; ++i) std::memcpy(to + i * kVectorBytes, &line[i], kVectorBytes);
}

// Other cores may see those stores late, unless this follows them.
inline void end_stores_around_cache() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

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

  // Reads `vectors` as kRows rows of words and leaves them column by column. A perfect shuffle
  // doubles a word's index, modulo the last index, so log2(kRows) of them swap row and column.
  template <int kRows, int kCount>
  [[gnu::always_inline]] static inline void transpose(Vector (&vectors)[kCount]) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 5
    for (int round = 1; round < kRows; round *= 2) {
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

// Transposes the cycles from `first` on, kColumns at most, of enough rows to fill a cache line of
// each plane. Planes often lie a power of two apart, where lines written piecemeal would evict each
// other. kDense says that a row holds exactly kColumns cycles.
template <class Word, int kColumns, bool kDense>
[[gnu::always_inline]] inline void transpose_tile(const CopyJob& job, int64_t row, int64_t first) {
  using Vector = typename Simd<Word>::Vector;
  constexpr int kLanes = Simd<Word>::kLanes;
  constexpr int kDepth = 1 + kColumns % 2;  // vectors a column: a shuffle takes them in pairs
  constexpr int kSteps = kCacheLine / kVectorBytes / kDepth;
  const int64_t stride = kDense ? kColumns * sizeof(Word) : job.row_stride;
  Vector columns[kSteps][kColumns * kDepth];
#pragma GCC unroll 4
  for (int step = 0; step < kSteps; ++step) {
    const std::byte* from =
        job.from + (row + step * kDepth * kLanes) * stride + first * sizeof(Word);
#pragma GCC unroll 16
    for (int i = 0; i < kColumns * kDepth; ++i) {
      constexpr int kRows = kDense ? 1 : kLanes / kColumns;  // a vector's separate loads
      const int64_t at = i * (kDense ? kVectorBytes : kRows * stride);
      columns[step][i] = Simd<Word>::template load<kRows>(from + at, stride);
    }
    Simd<Word>::template transpose<kDepth * kLanes>(columns[step]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kColumns; ++i) {
    if (first + i >= job.cycles) break;
    Vector line[4];
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part)
      line[part] = columns[part / kDepth][i * kDepth + part % kDepth];
    store_line(job.to + (first + i) * job.plane_stride + row * sizeof(Word), line,
               job.around_cache);
  }
}

// Transposes the leading rows of a job whose cycles are adjacent words, and returns how many.
template <class Word, int kColumns, bool kDense>
int64_t transpose_rows(const CopyJob job) {
  constexpr int kTileRows = kCacheLine / sizeof(Word);
  const int64_t stride = kDense ? kColumns * sizeof(Word) : job.row_stride;
  const int64_t groups = kDense ? 1 : (job.cycles + kColumns - 1) / kColumns;
  const int64_t row_bytes = groups * kColumns * sizeof(Word);
  if (job.readable < row_bytes) return 0;
  const int64_t safe_rows = std::min(job.rows, (job.readable - row_bytes) / stride + 1);
  const int64_t rows = safe_rows / kTileRows * kTileRows;

  // Many cycles go a few at a time over a block that stays in cache, as a CPU can follow only so
  // many sequences of writes. Meanwhile the next block is fetched, unless most of it is dropped.
  const int64_t block_rows = kTileRows * (groups == 1 ? 1 : kBlockTiles);
  const int64_t ahead = std::max(kPrefetchBytes, block_rows * stride);
  const int64_t share = stride > 2 * row_bytes + 4 * kCacheLine ? 0 : kTileRows * stride / groups;
  for (int64_t begin = 0; begin < rows; begin += block_rows) {
    const std::byte* next = job.from + begin * stride + ahead;
    const int64_t end = std::min(begin + block_rows, rows);
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t row = begin; row < end; row += kTileRows, next += share) {
        for (int64_t at = 0; at < share; at += kCacheLine) __builtin_prefetch(next + at);
        transpose_tile<Word, kColumns, kDense>(job, row, group * kColumns);
      }
    }
  }
  if (job.around_cache) end_stores_around_cache();
  return rows;
}

// Rows of up to kMost cycles are loaded as one dense stretch, and longer ones one by one.
template <class Word, int kMost>
int64_t transpose_any_rows(const CopyJob& job) {
  if constexpr (kMost > 1) {
    if (job.row_stride == kMost * sizeof(Word)) return transpose_rows<Word, kMost, true>(job);
    return transpose_any_rows<Word, kMost - 1>(job);
  } else {
    constexpr int kLanes = Simd<Word>::kLanes;
    if (job.cycles > 4) return transpose_rows<Word, std::min(kLanes, 8), false>(job);
    return job.cycles > 1 ? transpose_rows<Word, std::min(kLanes, 4), false>(job) : 0;
  }
}

void copy_line_around_cache(const std::byte* from, std::byte* to) {
  Simd<uint64_t>::Vector line[4];
  std::memcpy(line, from, kCacheLine);
  store_line(to, line, /*around_cache=*/true);
}

// Only whole lines can go around the cache, so a run also writes the end of the one before it.
void copy_run_around_cache(const CopyJob& job, int64_t row, int64_t cycle) {
  const int64_t unit = job.unit, row_stride = job.row_stride;
  const std::byte* from = job.from + row * row_stride + cycle * job.cycle_stride;
  std::byte* to = job.to + cycle * job.plane_stride + row * unit;
  int64_t done = -reinterpret_cast<int64_t>(to) & (kCacheLine - 1);
  if (row == 0) {
    std::memcpy(to, from, done);
  } else if (done > 0) {
    std::byte seam[2 * kCacheLine];
    std::memcpy(seam, from - row_stride + unit - kCacheLine, kCacheLine);
    std::memcpy(seam + kCacheLine, from, kCacheLine);
    copy_line_around_cache(seam + done, to + done - kCacheLine);
  }
  // What this plane needs a page from now. It moves on to the next row at `turn`.
  constexpr int64_t kAhead = 4096;
  const int64_t turn = unit - kAhead % unit;
  const std::byte* ahead = from + kAhead / unit * row_stride + kAhead % unit;
  __builtin_prefetch(ahead);
  for (; done + kCacheLine <= unit; done += kCacheLine) {
    __builtin_prefetch(ahead + done + (done < turn ? 0 : row_stride - unit));
    copy_line_around_cache(from + done, to + done);
  }
  if (row == job.rows - 1) std::memcpy(to + done, from + done, unit - done);
}

// Visits the runs from `first_row` on, a tile at a time and within it cycle by cycle.
template <class Visit>
[[gnu::always_inline]] inline void for_each_run(const CopyJob& job, int64_t first_row,
                                                int64_t tile_bytes, Visit visit) {
  const int64_t tile_rows = std::max<int64_t>(tile_bytes / (job.unit * job.cycles), 1);
  for (int64_t begin = first_row; begin < job.rows; begin += tile_rows) {
    const int64_t end = std::min(begin + tile_rows, job.rows);
    for (int64_t cycle = 0; cycle < job.cycles; ++cycle) {
#pragma GCC unroll 4
      for (int64_t row = begin; row < end; ++row) visit(row, cycle);
    }
  }
}

// Copies runs of at least a cache line, around the cache.
void copy_runs_around_cache(const CopyJob job) {
  constexpr int64_t kTileBytes = 64 << 10;
  for_each_run(job, 0, kTileBytes,
               [&](int64_t row, int64_t cycle) { copy_run_around_cache(job, row, cycle); });
  end_stores_around_cache();
}

// Copies run by run from `first_row` on. kUnit is the size of a run if it is known, or else 0.
template <int kUnit>
void copy_runs(const CopyJob job, int64_t first_row) {
  constexpr int64_t kTileBytes = 8192;  // read once from memory, then for each cycle from L1
  const int64_t unit = kUnit ? kUnit : job.unit;
  for_each_run(job, first_row, kTileBytes, [&](int64_t row, int64_t cycle) {
    std::memcpy(job.to + cycle * job.plane_stride + row * unit,
                job.from + cycle * job.cycle_stride + row * job.row_stride, unit);
  });
}

template <class Word>
void copy_words(const CopyJob& job) {
  constexpr int64_t kWord = sizeof(Word);
  const bool are_adjacent = job.cycle_stride == kWord && job.row_stride >= job.cycles * kWord;
  copy_runs<kWord>(job, are_adjacent ? transpose_any_rows<Word, kWord <= 2 ? 8 : 4>(job) : 0);
}

}  // namespace

void copy_on_cpu(CopyJob job) {
  if (job.bytes() == 0) return;
  if (job.around_cache && job.unit >= kCacheLine) return copy_runs_around_cache(job);
  job.around_cache &= (reinterpret_cast<int64_t>(job.to) | job.plane_stride) % kCacheLine == 0;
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

void copy_from_memory(const std::byte* from, std::byte* to, int64_t bytes) {
  if (bytes >= kLargerThanCache) return copy_runs_around_cache(plain_copy(from, to, bytes));
  constexpr int64_t kLeastPrefetched = 512 << 10;  // memcpy is best within a core's own cache
  if (bytes < kLeastPrefetched) {
    std::copy_n(from, bytes, to);
    return;
  }
  int64_t done = 0;
  for (; done + kPrefetchBytes < bytes; done += kCacheLine) {
    __builtin_prefetch(from + done + kPrefetchBytes);
    std::memcpy(to + done, from + done, kCacheLine);
  }
  std::copy(from + done, from + bytes, to + done);
}

void split(const CopyJob& job, int64_t limit, std::vector<CopyJob>& pieces) {
  const bool by_rows = job.rows > 1;
  const int64_t length = by_rows ? job.rows : job.unit;
  if (job.bytes() <= limit || length == 1) return pieces.push_back(job);
  // Whole cache lines keep the tail as well aligned as the head.
  const int64_t half = length > 2 * kCacheLine ? length / 2 / kCacheLine * kCacheLine : length / 2;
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
