// The emulator's settings and what it prints.
#include <unistd.h>

#include "state.h"

namespace emulator {

int setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

void trace(const std::string& message) {
  static const bool is_on = setting("EMULATE_TRACE", 0);
  if (is_on) say(message);
}

void say(const std::string& message) {
  fprintf(stderr, "[emulator %d] %s\n", getpid(), message.c_str());
}

void die(const std::string& message) {
  say(message);
  if (FILE* log = fopen(getenv("EMULATE_FAULTS"), "a")) {  // pytest swallows stderr on an abort
    fprintf(log, "[emulator %d] %s\n", getpid(), message.c_str());
    fclose(log);
  }
  abort();
}

}  // namespace emulator
