// Fuzzes the decoder: a damaged message is either refused or stays within its stated size.
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "core/message.h"
#include "error.h"

using namespace ddpsync::message;

int main() {
  std::mt19937_64 generator(0);
  const std::string layout = "'a' (a Python value)\n'b' (Float tensor [2, 3])\n";
  int accepted = 0, refused = 0;
  for (int round = 0; round < 100'000; ++round) {
    std::vector<std::byte> bytes(kHeadBytes);
    const Header made = make_header(layout, generator() % 64, generator() % 8192, "");
    std::memcpy(bytes.data(), &made, sizeof made);
    std::memcpy(bytes.data() + made.text_offset(), layout.data(), layout.size());
    for (int flips = generator() % 4; flips >= 0; --flips) {
      bytes[generator() % made.pickle_offset()] = static_cast<std::byte>(generator());
    }
    try {
      const Header header = read_header(bytes.data());
      if (header.wire_bytes() > kHeadBytes + 2 * kMaxValueBytes ||
          header.tensor_offset() + header.tensor_bytes > header.wire_bytes()) {
        return 1;
      }
      ++accepted;
      if (header.wire_bytes() > 1 << 16) continue;
      bytes.resize(header.wire_bytes());
      const auto* text = reinterpret_cast<const char*>(bytes.data()) + header.text_offset();
      if (first_difference({text, header.text_bytes}, layout).empty()) return 1;
    } catch (const ddpsync::Error&) {
      ++refused;
    }
  }
  std::printf("%d accepted and %d refused messages are right\n", accepted, refused);
  return accepted > 0 && refused > 0 ? 0 : 1;
}
