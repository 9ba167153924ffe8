#pragma once

#include <sstream>
#include <stdexcept>

namespace ddpsync {

// Reaches Python as ddpsync.DdpsyncError.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Error(text.str());
}

}  // namespace ddpsync
