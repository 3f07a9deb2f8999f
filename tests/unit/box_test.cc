#include <random>

#include "tensor/box_index.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

Box RandomBox(std::mt19937& random, size_t rank, int64_t longest) {
  Box box;
  for (size_t dim = 0; dim < rank; ++dim) {
    box.offset.push_back(static_cast<int64_t>(random() % 40));
    box.shape.push_back(static_cast<int64_t>(random() % (longest + 1)));
  }
  return box;
}

TEST(BoxIndex, FindsExactlyTheBoxesThatOverlap) {
  std::mt19937 random(1);
  for (size_t round = 0; round < 100; ++round) {
    std::vector<Box> boxes(random() % 300);
    std::vector<const Box*> pointers;
    pointers.reserve(boxes.size());
    for (Box& box : boxes) pointers.push_back(&(box = RandomBox(random, round % 4, 9)));
    const BoxIndex index(pointers);
    for (int query = 0; query < 10; ++query) {
      const Box box = RandomBox(random, round % 4, 20);
      std::vector<uint32_t> expected;
      for (uint32_t i = 0; i < boxes.size(); ++i) {
        if (boxes[i].Overlaps(box)) expected.push_back(i);
      }
      ASSERT_EQ(index.Overlapping(box), expected) << round;
    }
  }
}

std::vector<Dims> ElementsOf(const std::vector<Box>& boxes) {
  std::vector<Dims> elements;
  for (const Box& box : boxes) {
    for (const Box& element : Split(box, 1)) elements.push_back(element.offset);
  }
  return elements;
}

TEST(Box, RangeOfElementsIsAFewBoxesInOrder) {
  std::mt19937 random(2);
  for (size_t round = 0; round < 500; ++round) {
    const Box box = RandomBox(random, round % 5, 5);
    const std::vector<Dims> all = ElementsOf({box});
    const auto first = static_cast<int64_t>(random() % (all.size() + 1));
    const auto count = static_cast<int64_t>(random() % (all.size() - first + 1));
    const std::vector<Box> boxes = BoxesOfRange(box, first, count);
    ASSERT_EQ(ElementsOf(boxes), std::vector(all.begin() + first, all.begin() + first + count));
    ASSERT_LE(boxes.size(), std::max<size_t>(2 * box.shape.size(), 1));
  }
}

}  // namespace
}  // namespace tensorferry
