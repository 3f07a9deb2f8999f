#pragma once

#include <string>
#include <vector>

#include "proto/reflection.pb.h"

namespace tensorferry {

inline constexpr char kHealthService[] = "grpc.health.v1.Health";

// Answers one request of gRPC's reflection protocol. `services` are the server's, by full name.
reflection::Answer Reflect(const reflection::Question& question,
                           const std::vector<std::string>& services);

}  // namespace tensorferry
