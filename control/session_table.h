#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "control/reply.h"
#include "control/roster.h"
#include "control/session_config.h"
#include "proto/control.pb.h"

namespace tensorferry {

// The master's sessions. Each change is told to the members, and its caller is answered once they
// have confirmed it or after a short wait, so a change that has returned is normally seen by all.
//
// Not thread-safe. It has no clock of its own.
class SessionTable {
 public:
  SessionTable(Roster& roster, Nanos default_lease)
      : roster_(roster), default_lease_(default_lease) {}

  void Create(const v1::CreateSessionRequest& request, CallTimes times,
              const Reply<v1::CreateSessionResponse>& reply);
  void Extend(const v1::ExtendSessionRequest& request, CallTimes times,
              const Reply<v1::ExtendSessionResponse>& reply);
  void Close(const v1::CloseSessionRequest& request, CallTimes times,
             const Reply<v1::CloseSessionResponse>& reply);
  void Join(const v1::JoinSessionRequest& request, CallTimes times,
            const Reply<v1::JoinSessionResponse>& reply);
  void Leave(const v1::LeaveSessionRequest& request, CallTimes times,
             const Reply<v1::LeaveSessionResponse>& reply);
  v1::RenewSessionsResponse Renew(const v1::RenewSessionsRequest& request, Instant now);
  absl::StatusOr<v1::ListDevicesResponse> ListDevices(const v1::ListDevicesRequest& request) const;
  v1::DescribeClusterResponse Describe() const;

  // Ends those of the worker's memberships that still exist. Returns whom that was told to.
  std::vector<uint64_t> ApplyLeaving(uint64_t incarnation,
                                     const google::protobuf::RepeatedPtrField<v1::Leaving>& left);
  void RemoveWorker(uint64_t incarnation, bool died, const std::string& reason);
  // Collects the sessions whose lease has run out.
  void Tick(Instant now);

 private:
  struct Record {
    std::shared_ptr<v1::Session> session;
    std::set<uint64_t> holders;  // Ids of the members that joined, rather than were put in.
    Instant last_held;
  };
  using Workers = std::vector<v1::Worker>;

  absl::StatusOr<Record*> Find(const std::string& name, uint64_t id = 0);
  absl::StatusOr<Record*> FindAtVersion(const std::string& name, uint64_t version);
  Workers Select(const DeviceFilters& filters) const;
  // Calls `next` once each of `workers` has answered, or with the error that names those who did
  // not.
  void Ask(const Workers& workers, const std::string& name, CallTimes times,
           std::function<void(absl::Status)> next);
  absl::StatusOr<uint64_t> Admit(const v1::JoinSessionRequest& request, const Workers& founders,
                                 Instant now);
  Record& Add(const std::string& name, const v1::SessionConfig& config, Instant now);
  uint64_t AddMember(Record& record, const v1::Worker& worker, uint64_t id);
  void AddMembers(Record& record, const Workers& workers);
  std::vector<uint64_t> RemoveMember(Record& record, uint64_t id, bool died,
                                     const std::string& reason);
  // These two return the incarnations that they told.
  std::vector<uint64_t> Publish(Record& record);
  std::vector<uint64_t> End(Record& record, const std::string& reason);
  template <typename Response>
  void ReplyOnceSeen(const std::vector<uint64_t>& told, CallTimes times,
                     const Reply<Response>& reply, Response response);

  Roster& roster_;
  const Nanos default_lease_;
  std::map<std::string, Record> records_;
  std::map<std::pair<uint64_t, uint64_t>, Record*> memberships_;  // By incarnation and member id.
  Instant now_;                                                   // As of the last tick.
};

}  // namespace tensorferry
