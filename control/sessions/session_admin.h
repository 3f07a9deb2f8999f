#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "control/sessions/graph_planner.h"
#include "control/sessions/session_table.h"

namespace tensorferry {

// Serves the calls that create, change and end sessions. A caller is answered once the members have
// confirmed its change or after a short wait, so all have normally seen a change that has returned.
// MasterCore owns it. It runs under the master's mutex.
class SessionAdmin {
 public:
  SessionAdmin(WorkerRegistry& registry, SessionTable& table, const GraphPlanner& graphs,
               Nanos default_lease, size_t max_sessions)
      : registry_(registry),
        table_(table),
        graphs_(graphs),
        default_lease_(default_lease),
        max_sessions_(max_sessions) {}

  void Create(const v1::CreateSessionRequest& request, const RpcContext& rpc,
              const Reply<v1::CreateSessionResponse>& reply);
  void Extend(const v1::ExtendSessionRequest& request, const RpcContext& rpc,
              const Reply<v1::ExtendSessionResponse>& reply);
  void Close(const v1::CloseSessionRequest& request, const RpcContext& rpc,
             const Reply<v1::CloseSessionResponse>& reply);
  void Reset(const v1::ResetRequest& request, const RpcContext& rpc,
             const Reply<v1::ResetResponse>& reply);
  void Join(const v1::JoinSessionRequest& request, const RpcContext& rpc,
            const Reply<v1::JoinSessionResponse>& reply);
  void Leave(const v1::LeaveSessionRequest& request, const RpcContext& rpc,
             const Reply<v1::LeaveSessionResponse>& reply);
  absl::StatusOr<v1::ListDevicesResponse> ListDevices(const v1::ListDevicesRequest& request) const;
  v1::DescribeClusterResponse Describe(bool only_workers = false) const;

  void Tick(Instant now);
  void Shutdown() { Tick(kNever); }

 private:
  using Members = std::vector<v1::StoredMember>;
  // Gets the uncommitted change that creates a session, once all of its members have answered.
  using OnPrepared = std::function<void(absl::StatusOr<SessionChange>)>;

  struct WaitingJoin {
    v1::JoinSessionRequest request;
    RpcContext rpc;
    Reply<v1::JoinSessionResponse> reply;
  };

  void ExpireWaitingJoins(Instant now);
  void CreateAndJoin(const v1::JoinSessionRequest& request, const RpcContext& rpc,
                     const Reply<v1::JoinSessionResponse>& reply);
  void CommitJoin(const v1::JoinSessionRequest& request, std::optional<SessionChange> creation,
                  const RpcContext& rpc, const Reply<v1::JoinSessionResponse>& reply);
  absl::Status CheckNew(const std::string& name) const;
  void PrepareSession(const std::string& name, const v1::SessionConfig& config, RpcContext rpc,
                      const OnPrepared& next);
  // Calls `next` once all of `members` have answered, or with an error that names the rest.
  void PingAll(const Members& members, const std::string& name, const RpcContext& rpc,
               std::function<void(absl::Status)> next);
  absl::StatusOr<const SessionRecord*> FindExtended(const v1::ExtendSessionRequest& request) const;
  SessionChange NewSession(const std::string& name, const v1::SessionConfig& config) const;
  // Adds those that are alive and not yet in `record`, which may be null.
  absl::Status AddMembers(Members members, const SessionRecord* record,
                          SessionChange& change) const;
  absl::StatusOr<SessionChange> PlanJoin(const v1::JoinSessionRequest& request,
                                         std::optional<SessionChange> creation, uint64_t& id) const;
  template <typename Request, typename Response>
  void CommitAndDescribe(const Request& request, SessionRecord record, const SessionChange& change,
                         const RpcContext& rpc, const Reply<Response>& reply);
  template <typename Response>
  void ReplyOnceConfirmed(const absl::StatusOr<SessionTable::Notified>& notified, RpcContext rpc,
                          const Reply<Response>& reply, Response response);

  WorkerRegistry& registry_;
  SessionTable& table_;
  const GraphPlanner& graphs_;
  const Nanos default_lease_;
  const size_t max_sessions_;
  std::list<std::function<void(Instant)>> retries_;
  // Joins that wait for an earlier join to create their session, by its name and configuration.
  std::map<std::pair<std::string, std::string>, std::list<WaitingJoin>> waiting_joins_;
  Instant now_;  // As of the last tick.
  Instant next_retry_;
};

}  // namespace tensorferry
