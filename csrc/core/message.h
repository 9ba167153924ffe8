// Note [Messages]
// Every collective of ours moves messages: a header, then text, pickled values and tensors' bytes.
// The first round moves a head of fixed size, so ranks that disagree about the rest still make the
// same calls. Most messages end there, and a second round moves the rest of the others.
//
// A message proves that it arrived. An aborted NCCL collective ends as if it had succeeded, and may
// leave an earlier message, or parts of one, even on ranks that did not abort. So the header
// numbers the group's calls, and its checksum makes the message's 64-bit words sum to zero.
//
// Nothing here depends on torch or Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace ddpsync::message {

enum class Kind : uint32_t {
  kValues,        // the text, if any, is their layout or its digest
  kError,         // the text, if any, is the sender's error
  kFollowsOnGpu,  // the values come in a message of their own, by NCCL
};

struct Header {
  uint64_t checksum;
  uint32_t magic;
  Kind kind;
  uint64_t number;
  int64_t text_bytes, pickle_bytes, tensor_bytes;

  int64_t text_offset() const { return sizeof(Header); }
  int64_t pickle_offset() const { return text_offset() + text_bytes; }
  int64_t tensor_offset() const { return pickle_offset() + pickle_bytes; }
  // Of the whole message, in whole words.
  int64_t bytes() const { return (tensor_offset() + tensor_bytes + 7) / 8 * 8; }
};

// The checksum is left at zero.
Header make_header(Kind kind, uint64_t number, int64_t text_bytes, int64_t pickle_bytes,
                   int64_t tensor_bytes);

// A message in memory that someone else owns.
struct View {
  explicit View(const std::byte* bytes);

  // Whether call `number` can have sent this header. The rest may be read only if so.
  bool has_header_of(uint64_t number) const;
  uint64_t sum() const;
  std::string_view text() const { return section(header.text_offset(), header.text_bytes); }
  std::string_view pickle() const { return section(header.pickle_offset(), header.pickle_bytes); }

  const std::byte* bytes;
  Header header;

 private:
  std::string_view section(int64_t offset, size_t size) const {
    return {reinterpret_cast<const char*>(bytes) + offset, size};
  }
};

// A layout has one line a leaf, in sorted order. Returns the first line on which two differ.
std::pair<std::string, std::string> first_difference(std::string_view theirs,
                                                     std::string_view ours);

// Eight bytes that stand for a layout.
std::string digest(std::string_view layout);

}  // namespace ddpsync::message
