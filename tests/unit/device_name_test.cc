#include "base/device_name.h"

#include <climits>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"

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

DeviceName RandomName(std::mt19937& random) {
  const auto maybe = [&]<typename T>(std::initializer_list<T> values) -> std::optional<T> {
    if (random() % 3 == 0) return std::nullopt;
    return *(values.begin() + random() % values.size());
  };
  using std::string;
  return {maybe({string("a"), string("gpu"), string("my-job.1")}), maybe({0, 1}),
          maybe({1, 10, INT_MAX}), maybe({string("CPU"), string("GPU")}), maybe({0, 7})};
}

std::string RandomSpelling(std::mt19937& random, const DeviceName& name) {
  const auto text = [](const auto& field) { return field ? absl::StrCat(*field) : "*"; };
  std::string type = text(name.type);
  if (random() % 2 == 0) type = type == "GPU" ? "cuda" : absl::AsciiStrToLower(type);
  std::vector<std::string> parts = {
      "job:" + text(name.job), "replica:" + text(name.replica), "task:" + text(name.task),
      absl::StrCat(name.type && random() % 2 == 0 ? "" : "device:", type, ":", text(name.index))};
  std::erase_if(parts, [&](const std::string& part) {
    return (part == "device:*:*" || part == "job:*" || part == "task:*") && random() % 2 == 0;
  });
  std::shuffle(parts.begin(), parts.end(), random);
  return absl::StrCat(random() % 2 == 0 ? "/" : "", absl::StrJoin(parts, "/"));
}

TEST(DeviceName, RandomNamesParseFromAnySpellingAndMatchBothWays) {
  std::mt19937 random(1);
  for (int i = 0; i < 2000; ++i) {
    const DeviceName a = RandomName(random);
    const DeviceName b = RandomName(random);
    const std::string spelling = RandomSpelling(random, a);
    ASSERT_EQ(Name(spelling.c_str()), a) << spelling;
    ASSERT_EQ(Name(a.ToString().c_str()), a);
    ASSERT_EQ(a.Matches(b), b.Matches(a)) << a.ToString() << " and " << b.ToString();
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

TEST(WorkerName, NeedsJobAndTaskAndNoDevice) {
  EXPECT_EQ(Must(WorkerName::Parse("/job:a/task:1")), (WorkerName{"a", 0, 1}));
  EXPECT_THAT(WorkerName::Parse("/job:a"), Fails(kInvalidArgument, "no task"));
  EXPECT_THAT(WorkerName::Parse("a/*"), Fails(kInvalidArgument, "no task"));
  EXPECT_THAT(WorkerName::Parse("a/0/cpu:0"), Fails(kInvalidArgument, "names a device"));
}

}  // namespace
}  // namespace tensorferry
