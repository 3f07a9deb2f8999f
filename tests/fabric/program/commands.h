// The commands of test_host, which tests/fabric/run calls. They throw their errors.
#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"

#include "tensorferry/session.h"

namespace tensorferry::fabric {

// Waits for the other host, and answers calls. The first host meanwhile runs `command`, and returns
// its exit status. `bin` is the folder of the programs that callers may start.
int Meet(const std::string& bin, absl::Duration wait, const std::string& first_host,
         const std::vector<std::string>& command);
// Answers each worker that says hello, until the session ends.
void ServeCalls(Session& session, const std::string& bin);

// Prints the first part of the report's Markdown: the two hosts, with what `doctor` says of each.
void DescribeHosts();
// Prints what the script needs, one to a line: "hosts NAMES", "card NAME" for each pair of ports,
// "gpus on both" if so, and "note TEXT" for what a reader must know.
void PrintPlan();

struct BenchSettings {
  std::string sizes;
  std::string seconds;
};

// Prints the rows for a card of the plan, or for "auto". False if one failed or did not use RDMA.
bool MeasureCard(const std::string& card, const BenchSettings& settings);

}  // namespace tensorferry::fabric
