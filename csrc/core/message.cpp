#include "core/message.h"

#include <algorithm>
#include <cstring>

#include "error.h"

namespace ddpsync::message {
namespace {

constexpr uint64_t kMagic = 0x31'63'6e'79'73'70'64'64;  // "ddpsync1"

uint64_t fnv1a(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char c : text) hash = (hash ^ c) * 0x100000001b3;
  return hash;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

int64_t Header::wire_bytes() const {
  return std::max(kHeadBytes, tensor_offset() + tensor_bytes);
}

Header make_header(std::string_view text, int64_t pickle_bytes, int64_t tensor_bytes,
                   std::string_view largest) {
  const int64_t bytes = std::max<int64_t>(pickle_bytes + tensor_bytes, text.size());
  if (bytes > kMaxValueBytes) {
    fail("the message takes ", bytes, " bytes, over the limit of 16 MiB; its largest part is ",
         largest, ". Send large tensors with torch.distributed.broadcast.");
  }
  return {kMagic,
          fnv1a(text),
          0,
          static_cast<uint32_t>(text.size()),
          static_cast<uint32_t>(pickle_bytes),
          static_cast<uint32_t>(tensor_bytes)};
}

Header read_header(const std::byte* head) {
  Header header;
  std::memcpy(&header, head, sizeof header);
  if (header.magic != kMagic || header.text_bytes > kMaxValueBytes ||
      int64_t{header.pickle_bytes} + header.tensor_bytes > kMaxValueBytes) {
    fail(
        "received bytes that are not a ddpsync message. Every rank must make the same collective "
        "calls in the same order, with one version of ddpsync.");
  }
  return header;
}

std::string first_difference(std::string_view theirs, std::string_view ours) {
  std::string_view their_line, our_line;
  while (their_line == our_line && !(theirs.empty() && ours.empty())) {
    their_line = take_line(theirs);
    our_line = take_line(ours);
  }
  const auto shown = [](std::string_view line) {
    return line.empty() ? "no further leaf" : std::string(line);
  };
  return "the source has " + shown(their_line) + " where this rank has " + shown(our_line);
}

}  // namespace ddpsync::message
