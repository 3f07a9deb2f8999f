#include "runtime/session/session_manager.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

absl::StatusOr<WorkerSessionSpec> SpecOf(uint64_t handle, const v1::SessionUpdate& state) {
  const auto member = std::find_if(state.members().begin(), state.members().end(),
                                   [&](const v1::Member& each) { return each.id() == handle; });
  if (member == state.members().end()) return Invalid("this worker is not among the members");
  FERRY_ASSIGN_OR_RETURN(WorkerName worker, WorkerName::Parse(member->name()));
  return WorkerSessionSpec{state.name(), std::move(worker),
                           ParseDeviceIds(member->worker().devices()),
                           state.isolated() ? Resources::kPrivate : Resources::kBorrowed};
}

MemberChange ChangeOf(const Membership::Event& event) {
  using enum MemberChange::Kind;
  const bool joined = event.kind == Membership::Event::kJoined;
  const bool died = event.kind == Membership::Event::kDied;
  return {joined ? kJoined : died ? kDied : kLeft, event.name.ToString(), event.reason};
}

}  // namespace

SessionManager::SessionManager(std::shared_ptr<ProgressEngine> engine,
                               RendezvousManager& rendezvous, DeviceManager devices)
    : engine_(std::move(engine)), rendezvous_(rendezvous) {
  Add(kDefaultHandle, "", std::move(devices));
}

void SessionManager::Add(uint64_t handle, std::string name, DeviceManager devices) {
  auto session =
      std::make_shared<WorkerSession>(WorkerSession{std::move(name), std::move(devices)});
  Rendezvous& rendezvous = rendezvous_.Open(handle, session->name, session->devices);
  session->rendezvous = &rendezvous;
  session->pools = std::make_unique<PoolTable>(rendezvous);
  session->lease_renewer = std::make_unique<LeaseRenewer>(engine_, rendezvous.port());
  session->publications = std::make_unique<PublicationTable>(rendezvous);
  rendezvous.calls().AddService(rendezvous.relays());
  rendezvous.calls().AddService(*session->pools);
  rendezvous.calls().AddService(*session->lease_renewer);
  rendezvous.calls().AddService(*session->publications);
  if (make_graphs_) {
    session->graphs = make_graphs_(rendezvous);
    rendezvous.calls().AddService(*session->graphs);
  }
  sessions_.emplace(handle, std::move(session));
}

absl::Status SessionManager::Create(uint64_t handle, const WorkerSessionSpec& spec) {
  if (handle == kDefaultHandle) return Invalid("the empty handle names the default session");
  if (const Ending* ending = rendezvous_.EndingOf(handle)) return ending->status;
  if (sessions_.contains(handle)) {
    return Error(absl::StatusCode::kAlreadyExists, "the handle of ", Quoted(spec.name),
                 " is in use");
  }
  FERRY_ASSIGN_OR_RETURN(
      DeviceManager devices,
      sessions_.at(kDefaultHandle)->devices.ForSession(spec.worker, spec.devices, spec.resources));
  Add(handle, spec.name, std::move(devices));
  return absl::OkStatus();
}

absl::Status SessionManager::Apply(uint64_t handle, const v1::SessionUpdate& update) {
  if (handle == kDefaultHandle || !sessions_.contains(handle)) {
    FERRY_ASSIGN_OR_RETURN(const WorkerSessionSpec spec, SpecOf(handle, update));
    FERRY_RETURN_IF_ERROR(Create(handle, spec));
  }
  WorkerSession& session = *sessions_.at(handle);
  session.id = update.id();
  const std::vector<Membership::Event> events = session.membership.Apply(update);
  rendezvous_.UpdateMembers(handle, session.membership.version(), events);
  for (const std::weak_ptr<ChangeQueue>& watcher : session.watchers) {
    if (const std::shared_ptr<ChangeQueue> queue = watcher.lock()) {
      for (const Membership::Event& event : events) queue->Add(ChangeOf(event));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<WorkerSession*> SessionManager::Find(uint64_t handle) const {
  if (const auto found = sessions_.find(handle); found != sessions_.end())
    return found->second.get();
  if (const Ending* ending = rendezvous_.EndingOf(handle)) return ending->status;
  return absl::AbortedError("this worker has no such session; the worker may have restarted");
}

std::shared_ptr<WorkerSession> SessionManager::Delete(uint64_t handle, const Ending& ending) {
  if (handle == kDefaultHandle) return nullptr;
  rendezvous_.Close(handle, ending);  // Before the devices that it uses.
  auto deleted = sessions_.extract(handle);
  if (!deleted) return nullptr;
  if (on_deleted_) on_deleted_(handle);
  return std::move(deleted.mapped());
}

void SessionManager::DeleteInBackground(uint64_t handle, const Ending& ending) {
  engine_->PostCallback([session = Delete(handle, ending)] {});
}

void SessionManager::DeleteAll(const Ending& ending) {
  while (sessions_.size() > 1) DeleteInBackground(sessions_.rbegin()->first, ending);
}

void SessionManager::ClearContainers(const v1::ResourceReset& reset) {
  for (DeviceId id : ParseDeviceIds(reset.devices())) {
    const absl::StatusOr<const Device*> device = sessions_.at(kDefaultHandle)->devices.Find(id);
    if (!device.ok()) continue;
    for (const std::string& container : reset.containers()) {
      engine_->PostCallback([removed = (*device)->resources->Clear(container)] {});
    }
  }
}

std::vector<const WorkerSession*> SessionManager::List() const {
  std::vector<const WorkerSession*> list;
  for (const auto& [handle, session] : sessions_) {
    if (handle != kDefaultHandle) list.push_back(session.get());
  }
  std::ranges::sort(list, {}, &WorkerSession::name);
  return list;
}

}  // namespace tensorferry
