#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"

#include "control/session_record.h"
#include "proto/control.pb.h"

namespace tensorferry {

// Every edition of one published name in one session: who has it, and who has fetched it.
class Editions {
 public:
  // Gives the offer an edition and a rank, unless an earlier master has.
  v1::Placement Add(const SessionRecord::Seat& owner, const v1::Offer& offer);
  void MarkFilled(const v1::Placement& place);
  // `how` says what became of it.
  void Remove(const v1::Placement& place, const std::string& how, uint64_t session_version);
  void CountFetch(const v1::Receipt& receipt, const std::string& reader);

  // Nothing while the answer is still to come.
  std::optional<absl::StatusOr<v1::Edition>> Find(const v1::FindVersionRequest& request) const;
  std::string DescribeWait(const v1::FindVersionRequest& request) const;
  const std::set<std::string>& ReadersOf(uint64_t edition) const;
  bool empty() const { return editions_.empty(); }

 private:
  struct Edition {
    bool sealed() const { return layouts.size() >= publishers; }
    bool Admits(const SessionRecord::Seat& owner, const v1::Offer& offer) const;
    std::set<uint64_t> LostLayouts() const;
    bool Usable() const;
    v1::Edition Describe() const;

    uint64_t id;
    int64_t version;
    uint32_t publishers;
    bool restored;  // This master did not see it begin.
    std::string meta = {};
    std::map<uint64_t, uint64_t> layouts = {};    // Of all who published it, by member id.
    std::map<uint64_t, v1::Source> sources = {};  // By offer id.
    uint64_t last_rank = 0;
    std::string loss = {};
    uint64_t first_loss_at = UINT64_MAX;  // As a version of the session.
    std::set<std::string> readers = {};
  };

  std::list<Edition>::iterator Place(const SessionRecord::Seat& owner, const v1::Offer& offer);
  std::optional<absl::StatusOr<v1::Edition>> FindExactly(int64_t version) const;
  const Edition* Newest(std::optional<int64_t> after) const;

  std::list<Edition> editions_;  // Oldest first.
  std::optional<int64_t> highest_sealed_;
};

}  // namespace tensorferry
