// Which back ends two workers should try, judged by the hellos that they exchanged.
#pragma once

#include <string>
#include <vector>

#include "dataplane/transport/transports.h"

namespace tensorferry {

struct Candidate {
  const Transports::Entry* entry;
  std::string ruled_out;  // Why; empty if it is worth probing.
  bool may_pass = false;  // Whether that reason may.
  // What each end has said of it.
  std::string ours = {};
  std::string theirs = {};
};

absl::Status CheckSameProtocol(const v1::LinkHello& a, const v1::LinkHello& b);

// Every back end, fastest first. Both ends rule out the same ones.
std::vector<Candidate> RankBackends(const Transports& transports, const v1::LinkHello& ours,
                                    const v1::LinkHello& theirs);

// `path`, with how our GPU memory will travel over the back end with that name and capabilities.
Path WithGpuPath(Path path, std::string_view backend, const Capabilities& capabilities,
                 const v1::LinkHello& ours, const v1::LinkHello& theirs);

}  // namespace tensorferry
