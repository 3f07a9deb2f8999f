#include "cli/model_fetch.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <tuple>

#include "base/available_memory.h"
#include "base/ownership.h"
#include "base/status.h"
#include "cli/console.h"

namespace tensorferry {
namespace {

// After that many, the trainer is too quick for a fetch in two steps, and the whole is fetched.
constexpr int kMaxInspections = 10;

absl::Status RefuseStructures(const std::vector<std::string>& structures,
                              const std::stop_token& /*cancel*/) {
  if (structures.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "it is a nested value, whose structure and plain values a model's files cannot hold; fetch "
      "it from a program, or publish the tensors as a flat dict");
}

FetchOptions OptionsOfFetch(const ModelFetch& fetch) {
  return {.version = fetch.version,
          .serve = fetch.serve,
          .progress = std::make_shared<FetchProgress>(),
          .check = RefuseStructures};
}

absl::StatusOr<Fetched> AwaitFetch(const Future<Fetched>& future, const ModelFetch& fetch,
                                   const FetchProgress& progress) {
  const std::stop_callback cancel(fetch.interrupt, [&] { future.Cancel(); });
  std::optional<ProgressBar> bar;
  uint64_t shown = 0;
  for (bool done = !fetch.show_progress; !done;) {
    std::ignore = future.Wait(absl::Milliseconds(100));
    done = future.done();
    if (!bar && progress.total > 0) bar.emplace(progress.total.load());
    const uint64_t arrived = progress.done;
    if (bar) bar->Advance(arrived - std::exchange(shown, arrived));
  }
  return future.Wait();
}

absl::StatusOr<Fetched> FetchComparing(Session& session, const ModelFetch& fetch,
                                       const OwnedTensors& tensors, FetchOptions options) {
  options.compare = true;
  const TensorGroup views = ViewsOf(tensors);
  const ShardGroup out(views.begin(), views.end());
  absl::StatusOr<Fetched> fetched =
      AwaitFetch(session.Fetch(fetch.name, out, options), fetch, *options.progress);
  if (fetched.ok()) fetched->tensors = tensors;
  return fetched;
}

bool FitVersion(const OwnedTensors& tensors, const VersionInfo& info) {
  return std::equal(tensors.begin(), tensors.end(), info.tensors.begin(), info.tensors.end(),
                    [](const auto& ours, const PublishedTensor& theirs) {
                      return ours.first == theirs.name && ours.second.dtype() == theirs.dtype &&
                             ours.second.shape() == theirs.shape;
                    });
}

// How a fetch fails if the inspected version has since been retired, or published anew.
bool MayBeOutdated(const absl::Status& status) {
  return absl::IsAborted(status) || absl::IsNotFound(status) || absl::IsInvalidArgument(status);
}

// Returns nullopt, with its memory freed, if the whole must be fetched.
absl::StatusOr<std::optional<Fetched>> FetchOverEarlier(Session& session, const ModelFetch& fetch,
                                                        EarlierReader read_earlier) {
  OwnedTensors tensors;
  for (int inspections = 0; inspections < kMaxInspections; ++inspections) {
    FERRY_ASSIGN_OR_RETURN(const VersionInfo info,
                           session.Inspect(fetch.name, fetch.version, {.cancel = fetch.interrupt}));
    if (!info.structures.empty()) break;  // The fetch refuses it.
    if (tensors.empty() || !FitVersion(tensors, info)) {
      tensors.clear();  // First, so that two models are never in memory.
      tensors = AllocateZeros(info);
      if (tensors.empty()) break;
      FERRY_ASSIGN_OR_RETURN(const bool found, read_earlier(info, ViewsOf(tensors)));
      if (!found) break;
      continue;  // A trainer may have moved on while the disk was read.
    }

    // Only that version is known to have no other tensors than these.
    FetchOptions options = OptionsOfFetch(fetch);
    options.version = info.version;
    absl::StatusOr<Fetched> fetched = FetchComparing(session, fetch, tensors, options);
    if (!fetched.ok()) {
      if (options.progress->done > 0 || !MayBeOutdated(fetched.status())) return fetched.status();
    } else if (fetched->run == info.run && fetched->meta == info.meta) {
      return std::optional<Fetched>(*std::move(fetched));
    }
  }
  return std::optional<Fetched>();
}

}  // namespace

OwnedTensors AllocateZeros(const VersionInfo& info) {
  constexpr uint64_t kAlignment = alignof(std::max_align_t);
  const uint64_t room = AvailableMemory();
  std::vector<uint64_t> offsets;
  uint64_t total = 0;
  for (const PublishedTensor& tensor : info.tensors) {
    const uint64_t size =
        TensorView(static_cast<void*>(nullptr), tensor.dtype, tensor.shape).byte_size();
    if (size > room || total + size > room) return {};
    offsets.push_back(total);
    total += (size + kAlignment - 1) / kAlignment * kAlignment;
  }
  const MemoryOwner memory(std::calloc(total + 1, 1), std::free);
  if (memory == nullptr) return {};
  OwnedTensors tensors;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const PublishedTensor& tensor = info.tensors[i];
    void* const data = static_cast<std::byte*>(memory.get()) + offsets[i];
    tensors.emplace_back(tensor.name, Tensor(TensorView(data, tensor.dtype, tensor.shape), memory));
  }
  return tensors;
}

TensorGroup ViewsOf(const OwnedTensors& tensors) {
  TensorGroup views;
  for (const auto& [name, tensor] : tensors) views.emplace_back(name, tensor.view());
  return views;
}

absl::StatusOr<Fetched> FetchWhole(Session& session, const ModelFetch& fetch) {
  const FetchOptions options = OptionsOfFetch(fetch);
  return AwaitFetch(session.Fetch(fetch.name, options), fetch, *options.progress);
}

absl::StatusOr<Fetched> FetchInto(Session& session, const ModelFetch& fetch,
                                  const OwnedTensors& tensors) {
  return FetchComparing(session, fetch, tensors, OptionsOfFetch(fetch));
}

absl::StatusOr<Fetched> FetchChanges(Session& session, const ModelFetch& fetch,
                                     EarlierReader read_earlier) {
  FERRY_ASSIGN_OR_RETURN(std::optional<Fetched> fetched,
                         FetchOverEarlier(session, fetch, read_earlier));
  if (fetched) return *std::move(fetched);
  return FetchWhole(session, fetch);
}

}  // namespace tensorferry
