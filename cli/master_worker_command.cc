#include "base/status.h"
#include "base/system.h"
#include "cli/commands.h"

namespace tensorferry {
namespace {

template <typename Server>
absl::Status ServeUntilInterrupted(Server& server, void (Server::*stop)(), const Console& console) {
  const std::stop_callback on_interrupt(console.interrupt(), [&] { (server.*stop)(); });
  server.AwaitStop();
  return server.failure();
}

}  // namespace

absl::Status RunMaster(const MasterOptions& options, Console& console) {
  RaiseDescriptorLimit();  // Each worker has a connection.
  FERRY_ASSIGN_OR_RETURN(Master master, Master::Start(options));
  console.Report(
      "listening on " + master.address(),
      {{"listening", master.address()}, {"metrics", NullIfEmpty(master.metrics_address())}});
  return ServeUntilInterrupted(master, &Master::Stop, console);
}

absl::Status RunWorker(const WorkerOptions& options, Console& console) {
  FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
  console.Report("ready", {{"ready", true},
                           {"name", worker.name()},
                           {"address", worker.address()},
                           {"metrics", NullIfEmpty(worker.metrics_address())}});
  return ServeUntilInterrupted(worker, &Worker::Shutdown, console);
}

}  // namespace tensorferry
