#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "absl/container/btree_map.h"

#include "runtime/calls/served_call.h"
#include "runtime/pools/ticket.h"
#include "tensorferry/pool.h"

namespace tensorferry {

// How many of a pool's unexpired tickets are remembered after their leases, and how many before.
inline constexpr size_t kTicketsKept = 100'000;

// What peers have done with a ticket before its lease was made.
struct EarlyUse {
  std::vector<std::weak_ptr<ServedCall>> calls;  // In order. Some may be over.
  // By member id.
  std::set<uint64_t> callers;
  std::set<uint64_t> released;
  std::set<uint64_t> departed;
};

// What one pool knows of the tickets made in advance that have no lease now: those whose lease has
// ended, and those that peers have used early. Its ExposedPool uses it under the engine lock.
//
// A ticket that is forgotten stays refused, whatever any clock does. So none is leased under twice,
// and no call waits for a lease that has been and gone.
class TicketBook {
 public:
  explicit TicketBook(ProgressEngine& engine) : engine_(engine) {}

  // OK if a lease may yet be made under the ticket, and otherwise the error for its readers.
  absl::Status CheckOpen(const Ticket& ticket) const REQUIRES_ENGINE;
  bool HasEnded(const Ticket& ticket) const REQUIRES_ENGINE { return ended_.contains(ticket); }
  void NoteEnd(const Ticket& ticket, LeaseEnd how) REQUIRES_ENGINE;

  // Keeps the call until Take, or fails it at the ticket's expiry. After an error it is not kept.
  absl::Status Hold(const Ticket& ticket, ServedCall& call) REQUIRES_ENGINE;
  void NoteRelease(const Ticket& ticket, uint64_t member_id) REQUIRES_ENGINE;
  void OnDeparted(uint64_t member_id) REQUIRES_ENGINE;
  EarlyUse Take(const Ticket& ticket) REQUIRES_ENGINE;
  // Fails the calls that wait for this ticket.
  void Refuse(Ticket ticket, const absl::Status& status) REQUIRES_ENGINE;
  // No more leases will be made: fails the calls that wait, and those that would.
  void Close(const absl::Status& status) REQUIRES_ENGINE;

 private:
  struct Awaited {
    Awaited(ProgressEngine& engine, ProgressEngine::Closure expire)
        : timer(engine, std::move(expire)) {}

    EarlyUse use;
    ProgressEngine::Timer timer;
  };

  // Stands for some forgotten tickets. It never covers one that is newer than all of them, so long
  // expiries do not shut out later tickets.
  struct Horizon {
    void Extend(const Ticket& ticket);
    bool Covers(const Ticket& ticket) const {
      return ticket.made() <= made && ticket.expiry() <= expiry;
    }

    absl::Time made = absl::InfinitePast();
    absl::Time expiry = absl::InfinitePast();
  };

  absl::StatusOr<EarlyUse*> UseOf(const Ticket& ticket) REQUIRES_ENGINE;
  void Sweep() REQUIRES_ENGINE;

  ProgressEngine& engine_;
  absl::btree_map<Ticket, LeaseEnd> ended_ GUARDED_BY_ENGINE;
  size_t sweep_at_ GUARDED_BY_ENGINE = 0;
  std::map<Ticket, std::shared_ptr<Awaited>> awaited_ GUARDED_BY_ENGINE;
  Horizon expired_ GUARDED_BY_ENGINE;  // In case this host's clock is set back.
  Horizon crowded_out_ GUARDED_BY_ENGINE;
  absl::Status closed_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
