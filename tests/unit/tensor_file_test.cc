// What the parsers report. Files from the real libraries, and damaged ones, are in tests/command.

#include "formats/tensor_file.h"

#include <random>

#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

std::string Safetensors(const std::string& json) {
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + json;
}

std::string Npy(const std::string& dict) {
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(dict.size()) + '\0' + dict;
}

TEST(TensorFile, SafetensorsInOrderOfOffset) {
  const std::string header =
      Safetensors(R"({"a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [4, 16]},
      "__metadata__": {"format": "pt"}, "z": {"dtype": "F4", "shape": [8], "data_offsets": [0, 4]}}  )");
  const TensorFile file = Must(ParseHeader(header, header.size() + 16));
  EXPECT_THAT(file.metadata, testing::ElementsAre(testing::Pair("format", "pt")));
  EXPECT_THAT(file.tensors,
              testing::ElementsAre(testing::FieldsAre("z", DType::kFloat4E2M1FNx2, Dims{4},
                                                      header.size(), 4, false, false),
                                   testing::FieldsAre("a", DType::kBFloat16, Dims{2, 3},
                                                      header.size() + 4, 12, false, false)));
}

TEST(TensorFile, NpyAsPythonTwoWroteIt) {
  const std::string header =
      Npy("{'shape': (2L, 3L), u\"descr\": '>f8', 'fortran_order': True, }  \n");
  EXPECT_THAT(Must(ParseHeader(header, header.size() + 48)).tensors,
              testing::ElementsAre(testing::FieldsAre("", DType::kFloat64, Dims{2, 3},
                                                      header.size(), 48, true, true)));
}

TEST(TensorFile, DamagedHeadersAreRefusedOrConsistent) {
  std::mt19937 random(3);
  int refused = 0;
  for (const std::string& whole :
       {Safetensors(R"({"a":{"dtype":"I16","shape":[2,3],"data_offsets":[0,12]}})"),
        Npy("{'descr':[('x','<i2',(3,))],'fortran_order':False,'shape':(2,)}")}) {
    ASSERT_OK(ParseHeader(whole, whole.size() + 12));
    for (int round = 0; round < 3000; ++round) {
      std::string header = whole;
      header[random() % header.size()] =
          round % 2 == 0 ? static_cast<char>(random()) : whole[random() % whole.size()];
      const absl::StatusOr<TensorFile> file = ParseHeader(header, header.size() + 12);
      refused += file.ok() ? 0 : 1;
      if (!file.ok()) continue;
      // Other bytes may follow a .npy file's array.
      const uint64_t size = file->tensors.at(0).size;
      ASSERT_TRUE(file->format == FileFormat::kNpy ? size <= 12 : size == 12) << header;
    }
  }
  EXPECT_GT(refused, 4000);
}

}  // namespace
}  // namespace tensorferry
