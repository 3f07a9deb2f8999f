// Two workers pass a tensor through an embedded master. In real use each is a process of its own.

#include <array>
#include <cstdlib>
#include <iostream>

#include "tensorferry/tensorferry.h"

namespace ferry = tensorferry;

namespace {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << "\n";
  std::exit(1);
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace

int main() {
  const ferry::Master master = Check(ferry::Master::Start({.listen = "127.0.0.1:0"}));
  ferry::Worker trainer =
      Check(ferry::Worker::Start({.name = "trainer/0", .master = master.address()}));
  ferry::Worker rollout =
      Check(ferry::Worker::Start({.name = "rollout/0", .master = master.address()}));
  ferry::Session a = Check(trainer.Join("demo"));
  ferry::Session b = Check(rollout.Join("demo"));

  const std::array<float, 6> values = {0, 1, 2, 3, 4, 5};
  const ferry::Future<void> sent =
      a.Send("x", ferry::TensorView(values.data(), {2, 3}), {.to = "rollout/0"});
  const ferry::Message message = Check(b.Recv("x", {.source = "trainer/0"}).Wait());
  Check(sent.Wait());

  std::cout << "received " << message.tensor.view().byte_size() << " bytes from " << message.source
            << " over " << ferry::NameOf(Check(b.PathTo("trainer/0")).transport) << "\n";
  return std::equal(values.begin(), values.end(), message.tensor.data<float>()) ? 0 : 1;
}
