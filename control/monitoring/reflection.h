// What gRPC's reflection tells of a server.
#pragma once

#include <string>
#include <vector>

#include "proto/reflection.pb.h"

namespace tensorferry {

inline constexpr char kHealthService[] = "grpc.health.v1.Health";

// `services` are the full names of those that the server has.
reflection::Answer Reflect(const reflection::Question& question,
                           const std::vector<std::string>& services);

}  // namespace tensorferry
