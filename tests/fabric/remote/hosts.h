// How a program of test-cluster reaches the two hosts.
//
// Each host runs `test_host meet`, whose worker answers calls in JSON. They travel over
// Tensorferry's own TCP transport, so they need the token, are encrypted, and fail when the other
// end is lost.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "tensorferry/worker.h"
#include "tests/fabric/remote/test_process.h"

namespace tensorferry::fabric {

using Json = nlohmann::json;

// Holds the address of the hosts' master, in every process that test-cluster starts.
inline constexpr char kHostsVariable[] = "TENSORFERRY_TEST_HOSTS";
inline constexpr char kHostsSession[] = "hosts";
// What a test passes on to its peers.
inline constexpr std::array kTestVariables = {"TENSORFERRY_TEST_RDMA", "TENSORFERRY_TEST_GPUDIRECT",
                                              "UCX_MEM_CUDA_HOOK_MODE"};

// The first host's name or address as both reach it. Unset outside test-cluster.
std::optional<std::string> FirstHost();
// The worker of host 0 or 1.
std::string HostWorker(int host);
// For a worker that only carries calls, and so touches neither cards nor GPUs.
WorkerOptions CallOptionsOf(std::string name, std::string master);

// SendJson and JsonOf throw a StatusError.
void SendJson(Session& session, const std::string& to, const Json& value);
Future<Message> ReceiveJson(Session& session, const std::string& source, absl::Duration limit);
Json JsonOf(const Future<Message>& received);

struct Program {
  std::string name;  // One of those that host_server.cc knows.
  std::vector<std::string> arguments = {};
  std::map<std::string, std::string> variables = {};  // Likewise.
  std::string near = {};                              // An RDMA device, on whose cores it runs.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Program, name, arguments, variables, near)

// These are for one thread, and throw a StatusError if the host is lost.
Json CallHost(int host, const Json& request, absl::Duration takes = absl::ZeroDuration());
// The process's standard error goes to this one's.
std::unique_ptr<TestProcess> StartOnHost(int host, const Program& program);

}  // namespace tensorferry::fabric
