// A dataset's tasks, in pages that are sent, stored and kept in the same form.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "control/storage/journal.h"
#include "proto/jobs.pb.h"
#include "tensorferry/op.h"

namespace tensorferry {

inline constexpr uint64_t kTasksInPage = 2048;
// A request or answer takes further pages until it has this many bytes.
inline constexpr size_t kPageBytesInCall = 4 << 20;

inline uint64_t PagesFor(uint64_t tasks) { return (tasks + kTasksInPage - 1) / kTasksInPage; }

void AppendTask(const Task& task, v1::TaskPage& page);
Task TaskAt(const v1::TaskPage& page, int index);
absl::Status CheckTask(const Task& task);
// Checks that `page` can be page `number` of a list of `tasks` tasks.
absl::Status CheckPage(const v1::TaskPage& page, uint64_t number, uint64_t tasks);

// Such as `task 3 ("a.npy", 0 to 64)`.
std::string DescribeTask(uint64_t index, const Task& task);

// Which task comes at `position` of an epoch. Stored progress relies on it, so it cannot change.
uint64_t ShuffledIndex(uint64_t position, uint64_t tasks, uint64_t seed, uint64_t epoch);

// A journal record that belongs to the dataset or job with the id `owner`.
std::shared_ptr<v1::StoredRecord> NewRecord(uint64_t owner, uint64_t number = 0);

// A dataset at the master, as its journal records. It does not change once it has all its pages.
struct StoredDataset {
  static StoredDataset Begin(const v1::Dataset& info);

  uint64_t id() const { return head->owner(); }
  const v1::Dataset& info() const { return head->dataset(); }
  bool has_all_pages() const { return pages.size() == PagesFor(info().tasks()); }
  Task At(uint64_t index) const;
  void AddPage(v1::TaskPage page);
  void AddTo(Transaction& transaction) const;

  Record head;
  std::vector<Record> pages = {};
};

}  // namespace tensorferry
