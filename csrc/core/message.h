// The bytes of one broadcast: a header, then the layout as text, the pickled Python values, and the
// tensors' data. Nothing here depends on torch or Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ddpsync::message {

// Every message starts with this many bytes, so ranks that disagree about the rest still make the
// same calls. Most messages end there.
constexpr int64_t kHeadBytes = 4096;
constexpr int64_t kMaxValueBytes = 16 << 20;

struct Header {
  uint64_t magic;
  uint64_t fingerprint;  // of the layout
  uint32_t failed;       // if set, the text is the source's error instead of a layout
  uint32_t text_bytes, pickle_bytes, tensor_bytes;

  int64_t text_offset() const { return sizeof(Header); }
  int64_t pickle_offset() const { return text_offset() + text_bytes; }
  int64_t tensor_offset() const { return pickle_offset() + pickle_bytes; }
  int64_t wire_bytes() const;
};

// Refuses a message past the limit. `largest` names the leaf to blame.
Header make_header(std::string_view text, int64_t pickle_bytes, int64_t tensor_bytes,
                   std::string_view largest);

// Reads the header from kHeadBytes bytes, and refuses one that make_header cannot have made.
Header read_header(const std::byte* head);

// A layout has one line a leaf, in sorted order. Returns the first line on which two differ.
std::string first_difference(std::string_view theirs, std::string_view ours);

}  // namespace ddpsync::message
