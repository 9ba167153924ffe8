// Fuzzes the decoder: a damaged message is refused, and reading it stays within its stated size.
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "core/message.h"

using namespace ddpsync::message;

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
  return !first_difference(whole.text(), kLayout).empty() && whole.sum() == 0;
}

int main() {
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
