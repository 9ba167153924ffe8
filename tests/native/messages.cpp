// Fuzzes the decoder: a damaged message is refused, and reading it stays within its stated size.
// Then reduces the unaligned rows of 1,024 ranks.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "core/message.h"
#include "core/reduction.h"

using namespace ddpsync::message;
using namespace ddpsync::reduction;

std::mt19937_64 generator(0);
const std::string kLayout = "'a' (a Python value)\n'b' (Float tensor [2, 3])\n";

std::vector<std::byte> random_message(uint64_t number) {
  Header header =
      make_header(Kind::kValues, number, kLayout.size(), generator() % 64, generator() % 512);
  std::vector<std::byte> bytes(header.bytes());
  for (std::byte& each : bytes) each = static_cast<std::byte>(generator());
  std::memcpy(bytes.data() + header.text_offset(), kLayout.data(), kLayout.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  header.checksum = -View(bytes.data()).sum();
  std::memcpy(bytes.data(), &header, sizeof header);
  return bytes;
}

// As a receiver does, it reads as many bytes as the header announces.
bool is_accepted(std::vector<std::byte> bytes, uint64_t number) {
  const View head(bytes.data());
  if (!head.has_header_of(number) || head.header.bytes() > 1 << 16) return false;
  bytes.resize(head.header.bytes());
  bytes.shrink_to_fit();
  const View whole(bytes.data());
  return !first_difference(whole.text(), kLayout).first.empty() && whole.sum() == 0;
}

constexpr int kRanks = 1024;

// The result of `op` over each rank's `value(rank)`, or nothing if it overflows.
template <class Value>
std::optional<long double> reduced(Op op, Value value) {
  using T = decltype(value(0));
  constexpr int64_t kStride = sizeof(T) + 1;
  std::vector<std::byte> bytes(kRanks * kStride);
  for (int rank = 0; rank < kRanks; ++rank) {
    const T each = value(rank);
    std::memcpy(&bytes[rank * kStride + 1], &each, sizeof each);
  }
  const Rows rows{&bytes[1], kStride, kRanks};
  std::optional<long double> result;
  const auto take = [&](auto total) { result = total; };
  try {
    if constexpr (std::is_same_v<T, Number>) {
      combine_numbers(op, rows, take);
    } else {
      combine(op, kRanks, [&](int rank) { return rows.read<T>(rank, 0); }, take);
    }
  } catch (const Overflow&) {
  }
  return result;
}

bool reduces_many_ranks() {
  const auto extremes = [](int rank) { return rank < kRanks / 2 ? INT64_MAX : -INT64_MAX; };
  const auto one_nan = [](int rank) { return rank == 700 ? NAN : float(rank); };
  const auto one_float = [](int rank) {
    Number number{Number::Type::kInt, {rank}};
    if (rank == 700) number.type = Number::Type::kFloat, number.real = 700.5;
    return number;
  };
  return reduced(Op::kSum, extremes) == 0 && reduced(Op::kMin, extremes) == -INT64_MAX &&
         !reduced(Op::kSum, [](int) { return uint8_t{1}; }) &&
         !reduced(Op::kSum, [](int) { return int64_t{1} << 53; }) &&
         reduced(Op::kSum, [](int) { return -(int64_t{1} << 53); }) == INT64_MIN &&
         reduced(Op::kMean, [](int) { return INT64_MIN; }) == INT64_MIN &&
         reduced(Op::kSum, [](int rank) { return rank % 2 == 0; }) == kRanks / 2 &&
         reduced(Op::kAll, [](int rank) { return rank != 700; }) == 0 &&
         reduced(Op::kMean, [](int) { return 3e38f; }) == 3e38f &&
         std::isnan(*reduced(Op::kMin, one_nan)) && std::isnan(*reduced(Op::kMax, one_nan)) &&
         reduced(Op::kSum, one_float) == kRanks * (kRanks - 1) / 2 + 0.5;
}

int main() {
  if (!reduces_many_ranks()) return 1;
  constexpr int kRounds = 30'000;
  for (int number = 0; number < kRounds; ++number) {
    std::vector<std::byte> bytes = random_message(number);
    if (!is_accepted(bytes, number) || is_accepted(bytes, number + 1)) return 1;
    bytes[generator() % (number % 2 ? sizeof(Header) : bytes.size())] ^=
        static_cast<std::byte>(1 + generator() % 255);
    if (is_accepted(bytes, number)) return 1;
  }
  std::printf("%d whole, stale and damaged messages are right\n", kRounds);
}
