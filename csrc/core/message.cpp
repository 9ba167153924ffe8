#include "core/message.h"

#include <algorithm>
#include <cstring>

namespace ddpsync::message {
namespace {

constexpr uint32_t kMagic = 0x32'70'64'64;  // "ddp2"
constexpr int64_t kMostSectionBytes = int64_t{1} << 40;

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

Header make_header(Kind kind, uint64_t number, int64_t text_bytes, int64_t pickle_bytes,
                   int64_t tensor_bytes) {
  return {/*checksum=*/0, kMagic,       kind,        number,
          text_bytes,     pickle_bytes, tensor_bytes};
}

View::View(const std::byte* bytes) : bytes(bytes) {
  std::memcpy(&header, bytes, sizeof header);
}

bool View::has_header_of(uint64_t number) const {
  for (const int64_t size : {header.text_bytes, header.pickle_bytes, header.tensor_bytes}) {
    if (size < 0 || size > kMostSectionBytes) return false;
  }
  return header.magic == kMagic && header.kind <= Kind::kFollowsOnGpu && header.number == number;
}

uint64_t View::sum() const {
  uint64_t total = 0;
  for (int64_t offset = 0, end = header.bytes(); offset < end; offset += sizeof total) {
    uint64_t word;
    std::memcpy(&word, bytes + offset, sizeof word);
    total += word;
  }
  return total;
}

std::pair<std::string, std::string> first_difference(std::string_view theirs,
                                                     std::string_view ours) {
  std::string_view their_line, our_line;
  while (their_line == our_line && !(theirs.empty() && ours.empty())) {
    their_line = take_line(theirs);
    our_line = take_line(ours);
  }
  const auto shown = [](std::string_view line) {
    return line.empty() ? "no further leaf" : std::string(line);
  };
  return {shown(their_line), shown(our_line)};
}

// FNV-1a, since std::hash may differ between the ranks' standard libraries.
std::string digest(std::string_view layout) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : layout) hash = (hash ^ byte) * 0x100000001b3;
  return {reinterpret_cast<const char*>(&hash), sizeof hash};
}

}  // namespace ddpsync::message
