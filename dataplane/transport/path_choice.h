// Which transports two workers should try, judged by what each says of itself.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

#include "proto/link.pb.h"
#include "tensorferry/path.h"

namespace tensorferry {

struct Candidate {
  Transport transport;
  std::string ruled_out;  // Why; empty if it is worth probing.
};

v1::HostIdentity ThisHost();

absl::Status CheckSameProtocol(const v1::LinkHello& a, const v1::LinkHello& b);
// Whether the two can talk at all.
absl::Status CheckCompatible(const v1::LinkHello& a, const v1::LinkHello& b);

// Every transport, fastest first. Both ends rule out the same ones.
std::vector<Candidate> RankTransports(const v1::LinkHello& a, const v1::LinkHello& b);

// `path`, with how the GPU memory of `ours` will travel on it.
Path WithGpuPath(Path path, const v1::LinkHello& ours, const v1::LinkHello& theirs);

}  // namespace tensorferry
