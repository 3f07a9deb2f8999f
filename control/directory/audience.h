#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "control/sessions/session_record.h"

namespace tensorferry {

struct DepartedMember {
  std::string name;
  std::string job;
  std::string how;      // Completes the sentence "WORKER ...".
  bool used_directory;  // It has published or asked for some name.
  uint64_t joined_version;
  uint64_t left_version;
  Instant left_at;
};

// One instance of a version, and who has fetched it.
struct Readership {
  uint64_t serial;
  uint64_t begun_at;  // As a version of the session.
  const std::set<std::string>* readers;
};

// How many workers may still fetch one instance. It points into the list of the departed.
struct Prospects {
  // An error if departures have put `wanted` readers out of reach. `waiter` has published it.
  absl::Status Check(uint64_t wanted, const SessionRecord::Member& waiter, Instant now) const;

  size_t fetched = 0;
  size_t expected = 0;                      // Readers that are present, and have not fetched it.
  size_t possible = 0;                      // Other members, which have shown no interest.
  std::vector<const DepartedMember*> lost;  // Readers that went without it, oldest first.
  bool is_guess = false;                    // Nobody has asked for the name yet.
};

// Who uses one published name, by their names in the session. Directory owns it.
//
// Readers do not sign up, so a publisher that waits for some cannot say for which. A member counts
// as a reader if it, or another of its job, has asked for the name. What is forgotten here can only
// change whether such a wait fails early: it never makes one succeed.
class Audience {
 public:
  void NotePublished(const SessionRecord::Member& member) { Of(member).published = true; }
  void NoteAsked(const SessionRecord::Member& member) { Of(member).asked = true; }
  void NoteFetched(const SessionRecord::Member& member, uint64_t serial);
  // A wait for readers has succeeded, so later versions do not miss those that it did without.
  void NoteSatisfied(uint64_t serial, uint64_t session_version);
  void Forget(const std::string& member) { users_.erase(member); }

  Prospects ProspectsOf(const Readership& instance, const SessionRecord& session,
                        const std::deque<DepartedMember>& departed) const;

 private:
  struct User {
    uint64_t member_id = 0;
    std::string job;
    bool published = false;
    bool asked = false;
    uint64_t last_fetched = 0;  // A serial.
    bool follows = false;       // It has fetched a second version without leaving in between.
  };

  User& Of(const SessionRecord::Member& member);
  const User& Find(const std::string& member) const;
  bool WasDoneWithout(const DepartedMember& member, const Readership& instance) const;

  std::map<std::string, User> users_;
  uint64_t satisfied_serial_ = 0;
  uint64_t satisfied_at_ = 0;  // As a version of the session.
};

}  // namespace tensorferry
