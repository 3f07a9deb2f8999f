// One-sided reads within this process, which happen only when the test says so.
#pragma once

#include <cstring>
#include <deque>

#include "dataplane/transfer/one_sided_reader.h"

namespace tensorferry {

class QueueReader : public OneSidedReader, private MemoryRegistrar {
 public:
  MemoryRegistrar* registrar() override { return this; }

  bool idle() const { return reads_.empty(); }
  // A read that has failed leaves rubbish.
  void EndOne(bool failed = false) {
    if (idle()) return;
    const Read read = std::move(reads_.front());
    reads_.pop_front();
    for (const Get& get : read.gets) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the peer is in this process.
      const auto* from = reinterpret_cast<const void*>(get.address);
      failed ? std::memset(get.to.data(), '?', get.to.size())
             : std::memcpy(get.to.data(), from, get.to.size());
    }
    read.done();
  }

 private:
  struct Read {
    std::vector<Get> gets;
    std::function<void()> done;
  };

  std::shared_ptr<RemoteKey> Unpack(std::string_view) override {
    return std::make_shared<RemoteKey>();
  }
  void Start(std::vector<Get> gets, std::function<void()> done) override {
    reads_.push_back({std::move(gets), std::move(done)});
  }
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes wanted) override {
    auto region = std::make_shared<MemoryRegion>();
    region->range = wanted;
    return region;
  }
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu&, const GpuAllocation&,
                                                              MutableBytes) override {
    return absl::UnimplementedError("no GPU");
  }
  size_t max_region_size() const override { return kRegionSize; }
  bool caches() const override { return true; }
  bool limited() const override { return true; }  // So that a message takes several grants.

  static constexpr size_t kRegionSize = 8192;

  std::deque<Read> reads_;
};

}  // namespace tensorferry
