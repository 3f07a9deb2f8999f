// Jobs whose elements are made on a GPU, or land on one.

#include "tests/support/jobs.h"

#include <filesystem>

#include "tests/cuda/on_gpu.h"
#include "tests/fabric/remote/hosts.h"

namespace tensorferry {
namespace {

size_t SizeOfElement(int64_t index) { return index % 3 == 0 ? kLarge : 100 * index; }

TEST_P(OnGpu, ElementsLandOnTheGpuInOrderAndASinkTakesThemFromOne) {
  if (fabric::FirstHost()) GTEST_SKIP() << "its workers share a temporary folder, and so a host";
  worker_options_.ops = {{.name = "on_gpu", .source = [](SourceContext& context) {
                            for (int64_t i = 0; i < 6; ++i) {
                              const GpuData data(Pattern(SizeOfElement(i), i));
                              FERRY_RETURN_IF_ERROR(context.Emit(data.view()));
                            }
                            return absl::OkStatus();
                          }}};
  AddPeer(kB, [] {});
  Start();
  const std::string folder = absl::StrCat(testing::TempDir(), "gpu-job-", getpid());
  Client client = Must(Client::Connect({master().address()}));
  ASSERT_OK(client.CreateDataset("made", {{{"only"}}, "on_gpu"}));
  ASSERT_OK(client.WaitJob(Must(client.SubmitJob("made", {.output = {{"stored", folder}}})).name));
  for (const char* dataset : {"made", "stored"}) {
    const std::string job = Must(client.SubmitJob(dataset, {.filters = {kB}})).name;
    Consumer consumer = Must(worker().Consume(job, {.device = "cuda:0"}));
    for (int64_t i = 0; i < 6; ++i) {
      const Element element = Must(consumer.Next()).value();
      ASSERT_EQ(element.tensor.view().device.type, DeviceType::kGpu);
      EXPECT_TRUE(Download(element.tensor.view()) == Pattern(SizeOfElement(i), i));
    }
    EXPECT_FALSE(Must(consumer.Next()).has_value());
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace tensorferry
