#include <cstdio>
#include <cstdlib>

#include "tests/fabric/program/commands.h"

int main(int argc, char** argv) try {
  using namespace tensorferry::fabric;
  // The bundle's libraries are loaded by now, and must not reach the host's programs.
  if (const char* path = getenv("host_library_path")) setenv("LD_LIBRARY_PATH", path, 1);
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto is = [&](const char* command, size_t count) {
    return words.size() > count && words[0] == command;
  };
  if (is("meet", 4)) {
    return Meet(words[1], absl::Seconds(std::stoi(words[2])), words[3],
                {words.begin() + 4, words.end()});
  }
  if (is("describe", 0)) return DescribeHosts(), 0;
  if (is("plan", 0)) return PrintPlan(), 0;
  if (is("measure", 3)) return MeasureCard(words[1], {words[2], words[3]}) ? 0 : 1;
  std::fputs("error: this program is only for test-cluster to call\n", stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
