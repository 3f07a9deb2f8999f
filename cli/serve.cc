#include "base/status.h"
#include "cli/commands.h"

namespace tensorferry {
namespace {

template <typename Server>
absl::Status ServeUntilInterrupted(Server& server, const Console& console) {
  const std::stop_callback stop(console.interrupt(), [&] { server.Stop(); });
  server.AwaitStop();
  return absl::OkStatus();
}

}  // namespace

absl::Status RunMaster(const MasterOptions& options, Console& console) {
  FERRY_ASSIGN_OR_RETURN(Master master, Master::Start(options));
  console.Report("listening on " + master.address(), {{"listening", master.address()}});
  return ServeUntilInterrupted(master, console);
}

absl::Status RunWorker(const WorkerOptions& options, Console& console) {
  FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
  console.Report("ready",
                 {{"ready", true}, {"name", worker.name()}, {"address", worker.address()}});
  return ServeUntilInterrupted(worker, console);
}

}  // namespace tensorferry
