#include "jobs/master/task_list.h"

#include <algorithm>
#include <bit>

#include "base/limits.h"
#include "base/system.h"

namespace tensorferry {
namespace {

uint64_t Mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

void AppendTask(const Task& task, v1::TaskPage& page) {
  page.mutable_names()->append(task.name);
  page.add_name_ends(page.names().size());
  page.add_starts(task.start);
  page.add_stops(task.stop);
}

Task TaskAt(const v1::TaskPage& page, int index) {
  const uint32_t begin = index == 0 ? 0 : page.name_ends(index - 1);
  return {page.names().substr(begin, page.name_ends(index) - begin), page.starts(index),
          page.stops(index)};
}

absl::Status CheckTask(const Task& task) {
  FERRY_RETURN_IF_ERROR(CheckSize("its name", task.name.size(), kMaxNameSize));
  if (task.start >= 0 && task.start <= task.stop) return absl::OkStatus();
  return Invalid("its start must be from 0 to its stop");
}

absl::Status CheckPage(const v1::TaskPage& page, uint64_t number, uint64_t tasks) {
  const auto& ends = page.name_ends();
  const int count = ends.size();
  if (number >= PagesFor(tasks) ||
      std::cmp_not_equal(count, std::min(kTasksInPage, tasks - number * kTasksInPage)) ||
      page.starts_size() != count || page.stops_size() != count ||
      !std::is_sorted(ends.begin(), ends.end()) || ends[count - 1] != page.names().size()) {
    return Invalid("the list of tasks is malformed");
  }
  for (int i = 0; i < count; ++i) FERRY_RETURN_IF_ERROR(CheckTask(TaskAt(page, i)));
  return absl::OkStatus();
}

std::string DescribeTask(uint64_t index, const Task& task) {
  std::string what = task.name.empty() ? "" : Quoted(task.name);
  if (task.start != 0 || task.stop != Task::kEnd) {
    absl::StrAppend(&what, what.empty() ? "" : ", ", task.start, " to ",
                    task.stop == Task::kEnd ? "the end" : absl::StrCat(task.stop));
  }
  return absl::StrCat("task ", index, what.empty() ? "" : " (" + what + ")");
}

// A Feistel network permutes a power of four, and is applied again until the result is a task's
// index, so the order need not be stored.
uint64_t ShuffledIndex(uint64_t position, uint64_t tasks, uint64_t seed, uint64_t epoch) {
  const int half = std::max(4, static_cast<int>(std::bit_width(tasks) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  const uint64_t key = Mix(Mix(seed) + epoch);
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = position & mask;
      position = (low << half) | ((position >> half) ^ (Mix(Mix(key + round) ^ low) & mask));
    }
  } while (position >= tasks);
  return position;
}

std::shared_ptr<v1::StoredRecord> NewRecord(uint64_t owner, uint64_t number) {
  auto record = std::make_shared<v1::StoredRecord>();
  record->set_owner(owner);
  record->set_number(number);
  return record;
}

StoredDataset StoredDataset::Begin(const v1::Dataset& info) {
  auto head = NewRecord(RandomId());
  *head->mutable_dataset() = info;
  return {std::move(head)};
}

Task StoredDataset::At(uint64_t index) const {
  return TaskAt(pages[index / kTasksInPage]->page(), static_cast<int>(index % kTasksInPage));
}

void StoredDataset::AddPage(v1::TaskPage page) {
  auto record = NewRecord(id(), pages.size());
  page.mutable_names()->shrink_to_fit();
  *record->mutable_page() = std::move(page);
  pages.push_back(std::move(record));
}

void StoredDataset::AddTo(Transaction& transaction) const {
  transaction.records.push_back(head);
  transaction.records.insert(transaction.records.end(), pages.begin(), pages.end());
}

}  // namespace tensorferry
