#include "base/device_name.h"

#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

DeviceName Name(const char* text) { return Must(DeviceName::Parse(text)); }

TEST(DeviceName, PrintsCanonicallyAndParsesBack) {
  const std::vector<std::pair<const char*, const char*>> spellings = {
      {"/job:a_b/replica:1/task:2/device:GPU:3", "/job:a_b/replica:1/task:2/device:GPU:3"},
      {"/device:GPU:3/task:2/job:a_b/replica:1", "/job:a_b/replica:1/task:2/device:GPU:3"},
      {"/task:2", "/task:2"},
      {"/", ""},
      {"", ""},
      {"/cpu:3", "/device:CPU:3"},
      {"/CPU:3", "/device:CPU:3"},
      {"/gpu:3", "/device:GPU:3"},
      {"CPU:10", "/device:CPU:10"},
      {"/job:*/replica:*/task:4/device:GPU:*", "/task:4/device:GPU:*"},
      {"/device:GPU", "/device:GPU:*"},
      {"/device:*:2", "/device:*:2"},
      {"cuda:1", "/device:GPU:1"},
      {"cuda", "/device:GPU:*"},
      {"cpu", "/device:CPU:*"},
      {"/device:gpu:1", "/device:GPU:1"},
      {"/job:my-job", "/job:my-job"},
      {"trainer/3", "/job:trainer/replica:0/task:3"},
      {" trainer/1/3/ ", "/job:trainer/replica:1/task:3"},
      {"trainer/3/cuda:1", "/job:trainer/replica:0/task:3/device:GPU:1"},
      {"gpu/0/cpu", "/job:gpu/replica:0/task:0/device:CPU:*"},
      {"trainer/*", "/job:trainer"},
  };
  for (const auto& [text, canonical] : spellings) {
    EXPECT_EQ(Name(text).ToString(), canonical) << text;
    EXPECT_EQ(Name(canonical), Name(text)) << text;
  }
}

TEST(DeviceName, ErrorsNameTheBadPart) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"foobar", "foobar"},
      {"/job:123", "job:123"},
      {"/task:-2", "task:-2"},
      {"/bar:3", "bar:3"},
      {"/job:a/device:GPU:3/extra", "extra"},
      {"cpu:abc", "cpu:abc"},
      {"/job:a/job:a", "job:a"},
      {"/cpu:0/device:GPU:0", "device:GPU:0"},
      {"/task:99999999999", "task:99999999999"},
      {"trainer/x", "task:x"},
      {"/job:", "job:"}};
  for (const auto& [text, part] : cases) {
    EXPECT_THAT(DeviceName::Parse(text),
                Fails(kInvalidArgument, absl::StrCat("bad part \"", part, "\"")))
        << text;
  }
}

TEST(DeviceName, MatchesUnlessAFieldDiffers) {
  EXPECT_TRUE(Name("/gpu:*").Matches(Name("a/0/gpu:7")));
  EXPECT_FALSE(Name("/gpu:*").Matches(Name("a/0/cpu:0")));
  EXPECT_TRUE(Name("/job:a").Matches(Name("/task:3")));
  EXPECT_FALSE(Name("/task:1").Matches(Name("/task:10")));
}

TEST(DeviceName, Merges) {
  EXPECT_EQ(Must(Name("/job:a").Merge(Name("/task:7"))), Name("/job:a/task:7"));
  EXPECT_THAT(Name("/job:a").Merge(Name("/job:b")), Fails(kInvalidArgument, "their job"));
}

TEST(WorkerName, NeedsJobAndTaskAndNoDevice) {
  EXPECT_EQ(Must(WorkerName::Parse("/job:a/task:1")), (WorkerName{"a", 0, 1}));
  EXPECT_THAT(WorkerName::Parse("/job:a"), Fails(kInvalidArgument, "no task"));
  EXPECT_THAT(WorkerName::Parse("a/*"), Fails(kInvalidArgument, "no task"));
  EXPECT_THAT(WorkerName::Parse("a/0/cpu:0"), Fails(kInvalidArgument, "names a device"));
}

}  // namespace
}  // namespace tensorferry
