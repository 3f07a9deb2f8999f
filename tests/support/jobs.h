// Sources that tests steer, and what their consumers see.
#pragma once

#include <functional>
#include <numeric>

#include "tests/support/data.h"
#include "tests/support/ops.h"

namespace tensorferry {

using BeforeElement = std::function<absl::Status(SourceContext&, int64_t number)>;

// Element n of the dataset is Pattern(size, n), for the arg `size`.
inline Op Patterns(const BeforeElement& before = nullptr) {
  return {.name = "patterns", .source = [before](SourceContext& context) {
            for (int64_t number = context.task().start; number < context.task().stop; ++number) {
              if (before) FERRY_RETURN_IF_ERROR(before(context, number));
              const Data data = Pattern(std::get<int64_t>(context.args().at("size")), number);
              FERRY_RETURN_IF_ERROR(context.Emit(View(data)));
            }
            return absl::OkStatus();
          }};
}

inline constexpr int64_t kInTask = 10;

inline Dataset PatternDataset(int64_t tasks, int64_t size = 8) {
  Dataset dataset{.source = "patterns", .args = {{"size", size}}};
  for (int64_t i = 0; i < tasks; ++i) dataset.tasks.push_back({"", i * kInTask, (i + 1) * kInTask});
  return dataset;
}

// Checks the bytes, and returns the elements' numbers.
inline Ints Take(Consumer& consumer, size_t most = SIZE_MAX) {
  Ints numbers;
  while (numbers.size() < most) {
    const std::optional<Element> element = Must(consumer.Next());
    if (!element) break;
    numbers.push_back(element->task * kInTask + element->index);
    EXPECT_TRUE(BytesOf(element->tensor) == Pattern(element->tensor.shape()[0], numbers.back()));
  }
  return numbers;
}

inline Ints Below(int64_t count) {
  Ints numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

inline Ints Sorted(Ints numbers, const Ints& more = {}) {
  numbers.insert(numbers.end(), more.begin(), more.end());
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

}  // namespace tensorferry
