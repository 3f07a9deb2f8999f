#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "control/directory/audience.h"
#include "control/sessions/session_record.h"
#include "proto/control.pb.h"

namespace tensorferry {

// The versions of one published name in one session: who offers each, and who has fetched it.
// Directory owns it.
//
// A restarted trainer may reuse a version number, so each publishing of a number is an instance
// with a random id ("edition" in directory.proto). A run lasts until the publishers restart, and
// only the newest run's instances can be found.
class VersionInstances {
 public:
  // Gives the offer an instance and a rank, unless an earlier master has.
  v1::Placement Add(const SessionRecord& session, const SessionRecord::Member& owner,
                    const v1::Offer& offer);
  void MarkFilled(const v1::Placement& place);
  // `how` completes the sentence "WORKER ..." in later errors.
  void Remove(const v1::Placement& place, const std::string& how, uint64_t session_version);
  // Removes all that the member offers.
  void OnDeparture(uint64_t member_id, const std::string& how, uint64_t session_version);
  void CountFetch(const v1::Receipt& receipt, const std::string& reader);

  // A restarted master learns from these what happened before it started.
  void RecallFetched(const v1::Receipt& receipt);
  void RecallRetired(const v1::Receipt& receipt, const SessionRecord::Member& publisher);

  // Returns nothing if the caller must wait.
  std::optional<absl::StatusOr<v1::Edition>> Find(const v1::FindVersionRequest& request) const;
  std::string DescribeWait(const v1::FindVersionRequest& request) const;
  // Of an instance that is not known, nobody is a reader.
  Readership ReadershipOf(uint64_t instance) const;
  bool empty() const { return instances_.empty(); }
  bool IsOffered() const;

  // For status reports: the instances that somebody offers, and when this master heard of each.
  void ForEachOffered(absl::FunctionRef<void(uint64_t instance, Instant since)> visit) const;
  // Without its session, name and age.
  v1::VersionReport Report(uint64_t instance) const;

 private:
  struct Instance {
    bool complete() const { return layouts.size() >= publishers; }
    // That member's offer as a publisher, or any publisher's if none is given. May be null.
    const v1::Source* Holder(std::optional<uint64_t> member_id = {}) const;
    // Whether no publisher has retired it or left.
    bool Intact() const;
    bool Admits(const SessionRecord::Member& owner, const v1::Offer& offer) const;
    std::set<uint64_t> LostLayouts() const;
    bool Usable() const;

    uint64_t id;
    int64_t version;
    uint32_t publishers;
    uint64_t run;
    uint64_t serial;
    uint64_t begun_at;      // As a version of the session.
    bool restored;          // This master did not see it begin.
    bool repeated = false;  // Its run had reached its number before.
    std::string meta = {};
    std::map<uint64_t, uint64_t> layouts = {};    // Of all who published it, by member id.
    std::map<uint64_t, v1::Source> sources = {};  // By offer id.
    uint64_t last_rank = 0;
    std::string loss = {};
    // Members that joined after this version of the session cannot complete it.
    uint64_t closed_at = UINT64_MAX;
    // Those that have left stay in it, or one that came back would count twice.
    std::set<std::string> readers = {};
    Instant since = Now();
  };
  struct Run {
    bool lost_publisher() const { return present.size() < publishers; }
    void Reach(int64_t version) { highest = std::max(highest, std::optional(version)); }
    void Add(uint64_t member_id) { publishers += present.insert(member_id).second ? 1 : 0; }

    uint64_t id = 0;
    bool restarted = false;
    std::optional<int64_t> highest = {};
    uint64_t publishers = 0;          // Those that have gone included.
    std::set<uint64_t> present = {};  // Member ids.
  };

  absl::StatusOr<Instance*> Place(const SessionRecord& session, const SessionRecord::Member& owner,
                                  const v1::Offer& offer);
  absl::Status CheckRepeat(const SessionRecord::Member& owner, int64_t version) const;
  // `publisher` is the reporting member's id, if that member published the instance.
  Instance& Recall(uint64_t id, int64_t version, uint32_t publishers, const v1::Stamp& stamp,
                   std::optional<uint64_t> publisher);
  void ForgetOldest();
  v1::Stamp StampOf(const Instance& instance) const;
  v1::Edition Describe(const Instance& instance) const;
  // The newest instance of that number in the newest run, which supersedes the others.
  const Instance* Current(int64_t version) const;
  std::optional<int64_t> AfterOf(const v1::FindVersionRequest& request) const;
  std::optional<absl::StatusOr<v1::Edition>> FindExactly(int64_t version) const;
  const Instance* Newest(std::optional<int64_t> after) const;

  std::list<Instance> instances_;  // By serial.
  uint64_t last_serial_ = 0;
  Run run_;
};

}  // namespace tensorferry
