#include "devices/host/mapped_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "base/system.h"
#include "dataplane/backends/mapped/mapped_copy.h"
#include "dataplane/backends/mapped/mapped_exporter.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

std::byte* StartOf(const MemoryOwner& block) { return static_cast<std::byte*>(block.get()); }

MappedKey KeyOf(const MemoryOwner& block) {
  return FindMapped(StartOf(block)).value_or(MappedBlock()).key;
}

MappedKey KeyOfFile(const FileDescriptor& file, uint64_t size) {
  struct stat info {};
  fstat(file.get(), &info);
  return {1, size, info.st_ino, getpid(), file.get()};
}

class ScopedLimit {
 public:
  ScopedLimit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource, &usual_);
    const rlimit lowered{value, usual_.rlim_max};
    EXPECT_EQ(setrlimit(resource, &lowered), 0);
  }
  ~ScopedLimit() { setrlimit(resource_, &usual_); }

 private:
  const int resource_;
  rlimit usual_{};
};

TEST(MappedMemory, IsFoundFromEachOfItsBytesUntilItIsFreed) {
  MemoryOwner block = Must(AllocateMapped(kLarge));
  const std::byte* start = StartOf(block);
  const MappedKey key = KeyOf(block);
  EXPECT_EQ(FindMapped(start + kLarge - 1).value_or(MappedBlock()).start, start);
  EXPECT_FALSE(FindMapped(start - 1));
  EXPECT_FALSE(FindMapped(start + key.size));
  block = nullptr;
  EXPECT_FALSE(FindMapped(start));
  EXPECT_EQ(fcntl(key.descriptor, F_GETFD), -1);
  EXPECT_NE(KeyOf(Must(AllocateMapped(kLarge))).id, key.id);
}

TEST(MappedMemory, AReadersMappingSeesWritesAndOutlivesTheBlock) {
  MemoryOwner block = Must(AllocateMapped(kLarge));
  const MemoryOwner mapping = Must(MapReadOnly(KeyOf(block)));
  const Data data = Pattern(kLarge, 1);
  std::memcpy(block.get(), data.data(), kLarge);
  block = nullptr;
  EXPECT_EQ(std::memcmp(mapping.get(), data.data(), kLarge), 0);
}

TEST(MappedMemory, NobodyElseCanWriteOrShrinkIt) {
  const MemoryOwner block = Must(AllocateMapped(kLarge));
  const MappedKey key = KeyOf(block);
  const MemoryOwner mapping = Must(MapReadOnly(key));
  EXPECT_NE(mprotect(mapping.get(), key.size, PROT_READ | PROT_WRITE), 0);
  EXPECT_NE(ftruncate(key.descriptor, 0), 0);
  EXPECT_NE(fallocate(key.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096), 0);
  EXPECT_EQ(pwrite(key.descriptor, "x", 1, 0), -1);
  EXPECT_EQ(mmap(nullptr, key.size, PROT_WRITE, MAP_SHARED, key.descriptor, 0), MAP_FAILED);
}

TEST(MappedMemory, AReaderRefusesWhatCouldFaultOrIsAnotherFile) {
  const FileDescriptor file(memfd_create("test", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(file.get(), 4096), 0);
  EXPECT_THAT(MapReadOnly(KeyOfFile(file, 4096)), Fails(kUnavailable, "could shrink"));
  ASSERT_EQ(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  EXPECT_THAT(MapReadOnly(KeyOfFile(file, 8192)), Fails(kUnavailable, "could shrink"));
  MappedKey key = KeyOfFile(file, 4096);
  EXPECT_OK(MapReadOnly(key));
  ++key.inode;
  EXPECT_THAT(MapReadOnly(key), Fails(kUnavailable, "is not the peer's memory"));

  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const FileDescriptor reading(ends[0]);
  close(ends[1]);  // Opening it for reading would now block.
  EXPECT_THAT(MapReadOnly(KeyOfFile(reading, 4096)), Fails(kUnavailable, "is not the peer's"));
}

TEST(MappedMemory, WorksUnmappedWhereAMemfdWouldPassALimit) {
  const auto allocate_and_fill = [](size_t size) {
    MemoryOwner block = Must(AllocateMapped(size));
    std::memset(block.get(), 1, size);
    return block;
  };
  EXPECT_FALSE(FindMapped(StartOf(allocate_and_fill(0))));
  MemoryOwner past_file_limit;
  {
    const ScopedLimit limit(RLIMIT_FSIZE, kLarge - 1);
    past_file_limit = allocate_and_fill(kLarge);
  }
  EXPECT_FALSE(FindMapped(StartOf(past_file_limit)));

  const ScopedLimit limit(RLIMIT_NOFILE, 200);
  std::vector<MemoryOwner> blocks(300);
  for (MemoryOwner& block : blocks) block = allocate_and_fill(kMinMappedSize);
  EXPECT_EQ(std::ranges::count_if(blocks, [](auto& each) { return !!FindMapped(StartOf(each)); }),
            50);
}

TEST(MappedMemory, MoreThanTheHostHasIsRefusedAtOnce) {
  EXPECT_THAT(AllocateMapped(uint64_t{1} << 50), Fails(kResourceExhausted, "are free"));
}

TEST(MappedMemory, AForkedChildSharesItButKeepsNoDescriptor) {
  const MemoryOwner block = Must(AllocateMapped(kLarge));
  const int descriptor = KeyOf(block).descriptor;
  const pid_t child = fork();
  if (child == 0) {
    *StartOf(block) = std::byte{7};
    _exit(fcntl(descriptor, F_GETFD) == -1 ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(*StartOf(block), std::byte{7});
}

TEST(MappedMemory, OnlyLongRunsAreGranted) {
  const MemoryOwner block = Must(AllocateMapped(kLarge));
  const auto grantable = [&](int64_t run, int64_t stride) {
    Payload payload;
    const TensorView view(block.get(), DType::kUInt8, {1000, run}, {stride, 1});
    payload.Append(Must(StridedBytes::From(view, Access::kRead)));
    return MappedExporter::GrantableAt(payload, 0, /*to_gpu=*/false);
  };
  EXPECT_EQ(grantable(100, 100), 100'000);
  EXPECT_EQ(grantable(512, 600), 512'000);
  EXPECT_EQ(grantable(511, 600), 0);
  EXPECT_EQ(grantable(100, 0), 0);
  EXPECT_EQ(grantable(65, 65), 0);
}

class MappedCopyTest : public testing::Test {
 protected:
  MappedCopy CopyInRunsOf(size_t run) {
    MappedRuns source;
    for (Bytes rest = std::as_bytes(std::span(data_)); !rest.empty();)
      rest = rest.subspan(source.runs.emplace_back(rest.first(std::min(run, rest.size()))).size());
    TensorView view = View(out_);
    view.guard = &guard_;
    destination_ = {};
    destination_.Append(Must(StridedBytes::From(view, Access::kWrite)));
    return {std::move(source), destination_, 0, gate_};
  }

  struct SwitchedGuard : internal::MemoryGuard {
    absl::Status Check() const override { return status; }
    absl::Status status;
  };

  const Data data_ = Pattern(kLarge, 1);
  Data out_ = Data(kLarge);
  SwitchedGuard guard_;
  Payload destination_;
  const std::shared_ptr<MemoryGate> gate_ = std::make_shared<MemoryGate>();
};

TEST_F(MappedCopyTest, SeveralThreadsCopyEveryByte) {
  for (const size_t run : {size_t{513}, size_t{300'001}, kLarge}) {
    std::ranges::fill(out_, 0);
    MappedCopy copy = CopyInRunsOf(run);
    const auto take_pieces = [&] {
      while (copy.CopyPiece()) {
      }
    };
    {
      const std::array<std::jthread, 2> threads = {std::jthread(take_pieces),
                                                   std::jthread(take_pieces)};
    }
    EXPECT_TRUE(copy.finished());
    EXPECT_TRUE(out_ == data_) << run;
  }
}

TEST_F(MappedCopyTest, AClosedGateEndsItWithoutAnotherWrite) {
  MappedCopy copy = CopyInRunsOf(kLarge);
  ASSERT_TRUE(copy.CopyPiece());
  const Data before = out_;
  gate_->Close();
  EXPECT_FALSE(copy.finished());
  copy.CopyPiece();
  EXPECT_TRUE(copy.finished());
  EXPECT_FALSE(copy.CopyPiece());
  EXPECT_TRUE(out_ == before);
}

TEST_F(MappedCopyTest, ADestinationThatWasGoneForOnePieceFailsIt) {
  MappedCopy copy = CopyInRunsOf(kLarge);
  guard_.status = absl::FailedPreconditionError("freed");
  ASSERT_TRUE(copy.CopyPiece());
  EXPECT_TRUE(out_ == Data(kLarge));
  guard_.status = absl::OkStatus();
  while (copy.CopyPiece()) {
  }
  EXPECT_THAT(copy.status(), Fails(kFailedPrecondition, "freed"));
}

}  // namespace
}  // namespace tensorferry
