#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include <ucp/api/ucp.h>

#include "dataplane/backends/ucx/context.h"
#include "dataplane/engine/progress_engine.h"

namespace tensorferry {

class UcxConnection;

// A UCP worker, polled by the engine for as long as it lives. It hands each active message to the
// connection whose token it carries. Its connections share it. Created, used and destroyed under
// the engine lock.
class UcxWorker : public ProgressEngine::Source {
 public:
  // With `peers_report_room`, a poller may sleep until something arrives although a send waits.
  static absl::StatusOr<std::shared_ptr<UcxWorker>> Create(ProgressEngine& engine,
                                                           std::shared_ptr<UcxContext> context,
                                                           bool peers_report_room = false)
      REQUIRES_ENGINE;

  UcxWorker(ProgressEngine& engine, std::shared_ptr<UcxContext> context, ucp_worker_h handle);
  ~UcxWorker() override;
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;

  ucp_worker_h get() const { return handle_; }
  ProgressEngine& engine() const { return engine_; }
  const std::shared_ptr<UcxContext>& context() const { return context_; }
  const std::string& address() const { return address_; }
  int event_fd() const { return event_fd_; }
  // Whether UCX found nothing to do at the last poll.
  bool quiet() const { return quiet_; }

  // UCX pairs two workers' endpoints by counting them. After one that the peer may not have
  // matched, each later one would be paired with the wrong end.
  void NoteUnmatchedEndpoint(const std::string& peer) { out_of_step_.insert(peer); }
  bool InStepWith(const std::string& peer) const { return !out_of_step_.contains(peer); }

  void AddConnection(uint64_t token, UcxConnection* connection) REQUIRES_ENGINE {
    connections_[token] = connection;
  }
  void RetryLater(std::shared_ptr<UcxConnection> connection) REQUIRES_ENGINE {
    retrying_.push_back(std::move(connection));
  }
  // Stops delivering to the connection, and keeps it until UCX has let go of it.
  void CloseConnection(uint64_t token, std::shared_ptr<UcxConnection> connection) REQUIRES_ENGINE;

  // Stops delivering to the connection, and keeps it and its endpoint while this worker lives.
  void ParkConnection(uint64_t token, std::shared_ptr<UcxConnection> connection) REQUIRES_ENGINE;

  bool Poll() override REQUIRES_ENGINE;
  std::optional<int> Arm() override REQUIRES_ENGINE;

 private:
  absl::Status Prepare();
  static ucs_status_t OnActiveMessage(void* self, const void* header, size_t header_size,
                                      void* data, size_t size, const ucp_am_recv_param_t* param)
      REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const std::shared_ptr<UcxContext> context_;
  ucp_worker_h handle_;
  std::string address_;
  int event_fd_ = -1;
  bool quiet_ = false;
  std::set<std::string> out_of_step_;
  absl::flat_hash_map<uint64_t, UcxConnection*> connections_;
  std::vector<std::shared_ptr<UcxConnection>> retrying_;
  std::vector<std::shared_ptr<UcxConnection>> closing_;
  std::vector<std::shared_ptr<UcxConnection>> parked_;
};

}  // namespace tensorferry
