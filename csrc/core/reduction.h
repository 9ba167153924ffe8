// Combines one value of each rank. Every rank does the same arithmetic in the same order, so all
// get the same bits. Nothing here depends on torch or Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "error.h"

namespace ddpsync::reduction {

// "any" and "all" are the maximum and the minimum of flags.
enum class Op { kAny, kAll, kSum, kMean, kMin, kMax };

struct Overflow : Error {
  Overflow() : Error("integer overflow") {}
};

// Each rank's bytes of one leaf. They need not be aligned.
struct Rows {
  const std::byte* first;
  int64_t stride;
  int ranks;

  template <class T>
  T read(int rank, int64_t offset) const {
    T value;
    std::memcpy(&value, first + rank * stride + offset, sizeof value);
    return value;
  }
};

// A sum of flags is a count, and a mean of integers is a fraction.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, bool>, int64_t, T>;
template <class T>
using Mean = std::conditional_t<std::is_integral_v<T>, double, T>;

// Passes the result of `op` over each rank's `read(rank)` to `take`. Values are combined in a type
// wide enough that only the result can overflow or be rounded to T.
template <class Read, class Take>
void combine(Op op, int ranks, Read read, Take take) {
  using T = decltype(read(0));
  using Wide = std::conditional_t<std::is_integral_v<T>, __int128, double>;
  Wide result = read(0);
  if (op != Op::kSum && op != Op::kMean) {
    const bool wants_least = op == Op::kMin || op == Op::kAll;
    for (int rank = 1; rank < ranks; ++rank) {
      const Wide value = read(rank);
      if (value != value || (wants_least ? value < result : value > result)) result = value;
    }
    return take(static_cast<T>(result));
  }
  for (int rank = 1; rank < ranks; ++rank) result += static_cast<Wide>(read(rank));
  if (op == Op::kMean) return take(static_cast<Mean<T>>(static_cast<double>(result) / ranks));
  if constexpr (std::is_integral_v<T>) {
    if (static_cast<Sum<T>>(result) != result) throw Overflow();
  }
  take(static_cast<Sum<T>>(result));
}

// A Python number. It carries its type, since a total that starts as 0 stays an int on a rank that
// has nothing to add. The result has the widest type of any rank, as in Python's own sum.
struct [[gnu::packed]] Number {
  enum class Type : uint8_t { kBool, kInt, kFloat } type;
  union [[gnu::packed]] {
    int64_t integer;
    double real;
  };
};

template <class Take>
void combine_numbers(Op op, const Rows& rows, Take take) {
  using Type = Number::Type;
  const auto number = [&](int rank) { return rows.read<Number>(rank, 0); };
  Type widest = Type::kBool;
  for (int rank = 0; rank < rows.ranks; ++rank) {
    if (number(rank).type > widest) widest = number(rank).type;
  }
  const auto combine_as = [&](auto type) {
    using T = decltype(type);
    const auto read = [&](int rank) {
      const Number each = number(rank);
      return each.type == Type::kFloat ? static_cast<T>(each.real) : static_cast<T>(each.integer);
    };
    combine(op, rows.ranks, read, take);
  };
  if (widest == Type::kBool) return combine_as(bool{});
  widest == Type::kInt ? combine_as(int64_t{}) : combine_as(double{});
}

}  // namespace ddpsync::reduction
