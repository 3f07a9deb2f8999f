#include "runtime/weights/publishing.h"

namespace tensorferry {
namespace {

// Whether it was raised in time.
bool AwaitSignal(const MemberContext& member, Signal<bool>& signal, const Patience& patience) {
  using namespace std::chrono_literals;
  while (!signal.done()) {
    if (patience.exhausted()) return false;
    if (member.callbacks == ProgressEngine::Callbacks::kLeaveToOthers) {
      patience.Pause(200us);  // Polling would run users' callbacks.
    } else {
      signal.Wait(TimeUntil(std::min(patience.deadline, Now() + 10ms))).IgnoreError();
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<uint64_t> Offer(const MemberContext& member,
                               const std::shared_ptr<OfferedVersion>& version,
                               const Patience& patience) {
  FERRY_RETURN_IF_ERROR(
      member.With([&](WorkerSession& session) { return session.publications->Add(version); }));
  if (version->offer.replica() && version->shards().empty()) {
    version->edition = version->offer.edition();
    return 0;  // Listed, it would make a retired version seem available.
  }
  FERRY_ASSIGN_OR_RETURN(const v1::Placement place,
                         member.directory.Offer(member.handle, version->offer, patience));
  version->edition = place.edition();
  return place.rank();
}

void Retire(const MemberContext& member, const std::shared_ptr<OfferedVersion>& version,
            const Patience& patience) {
  const auto free = std::make_shared<Signal<bool>>(member.engine);
  bool tells = false;
  {
    const ProgressEngine::Lock lock(*member.engine, member.callbacks);
    const absl::StatusOr<WorkerSession*> session = member.sessions.Find(member.handle);
    tells = session.ok() && !version->retiring();
    version->StopAdmitting();
    if (tells) (*session)->publications->RemoveWhenFree(version);
    if (patience.exhausted()) version->Revoke(Retired());
    version->WhenFree([free] { free->Raise(true); });
  }
  if (tells) {
    member.directory.NoteRetired(member.handle, version->offer.id());
    member.directory.Flush(member.handle, member.stopping);
  }
  if (AwaitSignal(member, *free, patience)) return;
  {
    const ProgressEngine::Lock lock(*member.engine, member.callbacks);
    version->Revoke(Retired());
  }
  AwaitSignal(member, *free, {});
}

}  // namespace tensorferry
