// Usage: scale master | scale all-to-all WORKERS TRANSPORT

#include <cstdio>

#include "perf/scale/scale.h"

int main(int argc, char** argv) try {
  using namespace tensorferry::scale;
  tensorferry::RaiseDescriptorLimit();
  setenv("TENSORFERRY_LOG_LEVEL", "error", 0);  // Helpers are killed when they are done.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto is = [&](const char* role, size_t arguments) {
    return words.size() == arguments + 1 && words[0] == role;
  };
  if (is("master", 0)) return MeasureMaster() ? 0 : 1;
  if (is("all-to-all", 2)) return MeasureAllToAll(std::stoi(words[1]), words[2]) ? 0 : 1;
  if (is("serve-master", 0)) {
    ServeMaster();
  } else if (is("serve-heartbeats", 3)) {
    ServeHeartbeats(words[1], std::stoi(words[2]), std::stoi(words[3]));
  } else if (is("serve-all-to-all", 4)) {
    ServeAllToAll(words[1], std::stoi(words[2]), std::stoi(words[3]), words[4]);
  } else {
    throw std::runtime_error("usage: scale master | scale all-to-all WORKERS TRANSPORT");
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "scale: %s\n", error.what());
  return 1;
}
