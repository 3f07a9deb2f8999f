#pragma once

#include "runtime/weights/fetch/read_task.h"

namespace tensorferry {

// Finds what a version has, and reads none of it.
class Inspection : public ReadTask {
 public:
  Inspection(MemberContext member, ReadRequest request)
      : ReadTask("inspect", std::move(member), std::move(request)) {}

  // Valid once it has succeeded.
  VersionInfo TakeResult() { return std::move(result_); }

 private:
  absl::Status Read(Sources& sources, const WaitLimit& /*wait_limit*/) override {
    FERRY_RETURN_IF_ERROR(sources.CheckKnowsEveryName());
    FetchProblems problems;
    WholeTargets(sources.catalog(), Ties::kApart, problems);
    result_ = DescribeVersion(sources);
    return problems.ToStatus();
  }

  VersionInfo result_;
};

}  // namespace tensorferry
