#include "dataplane/transfer/one_sided_reader.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/transfer/destination_writer.h"
#include "dataplane/transfer/run_grant.h"
#include "dataplane/transport/link_path.h"

namespace tensorferry {
namespace {

constexpr size_t kRunsPlannedAtOnce = 2048;

}  // namespace

// A place in a grant that is being read.
class OneSidedReader::Reading {
 public:
  struct Source {
    std::vector<RunGrant::Run> runs;
    std::vector<std::shared_ptr<RemoteKey>> keys;
  };

  Reading(std::shared_ptr<const Source> source, ByteRange range, GrantHold grant)
      : source_(std::move(source)),
        grant_(std::move(grant)),
        run_(source_->runs.data()),
        rest_(range) {}

  // In the message.
  ByteRange rest() const { return rest_; }
  uint64_t rest_of_run() const { return run_->size - into_run_; }

  // How many of the next `most` bytes come before a short get. UCX would put that into GPU memory
  // with a blocking copy of its own.
  uint64_t UntilShortGet(uint64_t most) const {
    uint64_t size = 0;
    for (const RunGrant::Run* run = run_; size < most; ++run) {
      const uint64_t get = std::min(most - size, run == run_ ? rest_of_run() : run->size);
      if (get < kMinDirectRun) break;
      size += get;
    }
    return size;
  }

  // Moves on by `size` bytes, and calls visit(address, key, length) for each run in them.
  template <typename Visit>
  void Advance(uint64_t size, Visit visit) {
    rest_ = {rest_.offset + size, rest_.length - size};
    while (size > 0) {
      const uint64_t length = std::min(size, rest_of_run());
      visit(run_->address + into_run_, source_->keys[run_->key].get(), length);
      size -= length;
      into_run_ += length;
      if (into_run_ < run_->size) return;
      ++run_;
      into_run_ = 0;
    }
  }

  void PlanGets(MutableBytes to, const MemoryRegion& region, std::vector<Get>& gets) {
    if (into_run_ == 0 && run_->size == to.size()) {  // As between two pools' blocks.
      gets.push_back({run_->address, source_->keys[run_->key].get(), to, &region});
      ++run_;
      rest_ = {rest_.offset + to.size(), rest_.length - to.size()};
      return;
    }
    Advance(to.size(),
            [&, next = to.data()](uint64_t address, RemoteKey* key, uint64_t length) mutable {
              gets.push_back({address, key, {next, length}, &region});
              next += length;
            });
  }

  // What OneSidedReader::Start is to call. The other arguments are DestinationWriter::BeginRead's.
  std::function<void()> Begin(DestinationWriter& writer, PayloadRegions::Regions regions,
                              Gpu* gpu = nullptr, GpuBuffer stage = {}) const {
    return [done = writer.BeginRead(grant_, gpu, rest_.offset, std::move(stage)), keys = source_,
            regions = std::move(regions)] { done(); };
  }

 private:
  std::shared_ptr<const Source> source_;
  GrantHold grant_;
  const RunGrant::Run* run_;
  uint64_t into_run_ = 0;
  ByteRange rest_;
};

bool OneSidedReader::Accepts(const Payload& destination, LinkPath& path) {
  if (!destination.HasHostRunsShorterThan(kMinDirectRun)) return true;
  path.NoteCopying(absl::UnimplementedError("a destination is strided in runs under 4 KiB"));
  return false;
}

absl::StatusOr<RemoteReader::Started> OneSidedReader::Read(const RemoteBytes& from,
                                                           DestinationWriter& writer,
                                                           uint64_t offset,
                                                           const GrantHold& grant) {
  const auto damaged = [] { return absl::DataLossError("the read grant is damaged"); };
  std::optional<RunGrant> parsed = RunGrant::Parse(from);
  if (!parsed) return damaged();
  auto source = std::make_shared<Reading::Source>(Reading::Source{std::move(parsed->runs), {}});
  for (const std::string_view key : parsed->keys) {
    if (source->keys.emplace_back(Unpack(key)) == nullptr) return damaged();
  }
  return Continue(Reading(std::move(source), {offset, from.size}, grant), writer);
}

absl::StatusOr<RemoteReader::Started> OneSidedReader::Continue(Reading reading,
                                                               DestinationWriter& writer) {
  const Started all{reading.rest().length};
  const bool direct = writer.path().gpu_mechanism() == ReadMechanism::kTransport;
  while (reading.rest().length > 0 && writer.may_read()) {
    std::vector<Get> gets;
    const bool on_gpu = writer.destination().GpuAt(reading.rest().offset) != nullptr;
    const bool in_place = (direct || !on_gpu) && PlanInPlace(reading, writer, gets);
    const bool was_slow = writer.regions().was_slow();
    PayloadRegions::Regions regions = writer.regions().TakeHeld();
    if (!gets.empty()) Start(std::move(gets), reading.Begin(writer, std::move(regions)));
    if (was_slow && reading.rest().length > 0) {
      writer.ContinueLater([this, reading, &writer]()
                               REQUIRES_ENGINE { return Continue(reading, writer); });
      break;
    }
    if (in_place) continue;
    if (!on_gpu) return Started{};

    const auto [offset, left] = reading.rest();
    uint64_t size = writer.destination().StretchAt(
        offset, std::min<uint64_t>(left, Gpu::kStageSize), direct ? kMinDirectGpuRun : UINT64_MAX);
    if (direct) size = std::max(reading.UntilShortGet(size), std::min(size, reading.rest_of_run()));
    FERRY_ASSIGN_OR_RETURN(const Started staged, ReadThroughStage(reading, size,
                                                                  direct && size >= kMinDirectGpuRun
                                                                      ? Gpu::Place::kOnGpu
                                                                      : Gpu::Place::kPinnedHost,
                                                                  writer));
    if (staged.size == 0) return staged;
    reading.Advance(size, [](auto&&...) {});
  }
  return all;
}

bool OneSidedReader::PlanInPlace(Reading& reading, DestinationWriter& writer,
                                 std::vector<Get>& gets) {
  Gpu* gpu = writer.destination().GpuAt(reading.rest().offset);
  MemoryRegistrar& registrar = *this->registrar();
  PayloadRegions& regions = writer.regions();
  const size_t shortest = gpu != nullptr ? kMinDirectGpuRun : 0;
  const std::vector<MutableBytes> runs =
      writer.destination().RunsIn(reading.rest(), shortest, kRunsPlannedAtOnce);
  gets.reserve(runs.size());
  for (MutableBytes run : runs) {
    while (!run.empty()) {
      if (run.size() < shortest) return false;
      const PayloadRegions::Entry* entry = regions.At(registrar, gpu, run);
      if (entry == nullptr) return writer.path().NoteCopying(regions.failure()), false;
      size_t length = std::min<size_t>(run.size(), entry->end - run.data());
      if (gpu != nullptr) length = reading.UntilShortGet(length);
      if (length == 0) return false;
      reading.PlanGets(run.first(length), *entry->region, gets);
      run = run.subspan(length);
      if (regions.was_slow()) return true;
    }
  }
  return true;
}

absl::StatusOr<RemoteReader::Started> OneSidedReader::ReadThroughStage(const Reading& reading,
                                                                       uint64_t size,
                                                                       Gpu::Place place,
                                                                       DestinationWriter& writer) {
  const bool on_gpu = place == Gpu::Place::kOnGpu;
  if (!on_gpu) FERRY_RETURN_IF_ERROR(writer.path().CheckMayStage());
  Gpu& gpu = *writer.destination().GpuAt(reading.rest().offset);
  const auto read = [this, reading, size, on_gpu, &gpu, &writer](const GpuBuffer& stage)
                        REQUIRES_ENGINE -> absl::StatusOr<Started> {
    const absl::StatusOr<std::shared_ptr<MemoryRegion>> region =
        on_gpu ? RegisterStage(*registrar(), gpu, stage.bytes) : registrar()->Register(stage.bytes);
    if (region.ok()) {
      std::vector<Get> gets;
      Reading(reading).PlanGets(stage.bytes, **region, gets);
      Start(std::move(gets), reading.Begin(writer, {*region}, &gpu, stage));
      return Started{size};
    }
    if (!on_gpu) return writer.path().NoteCopying(region.status()), Started{};
    writer.path().NoteStaging(region.status());
    return ReadThroughStage(reading, size, Gpu::Place::kPinnedHost, writer);
  };
  return writer.WithStaging(gpu, size, place, read);
}

}  // namespace tensorferry
