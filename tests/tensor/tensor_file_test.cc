// What real NumPy and safetensors write is tested in tests/e2e/test_cli_files.py.
#include "tensor/file/tensor_file.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/tensor/memory_file.h"

namespace warpline {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

template <typename T>
std::string Bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::unique_ptr<TensorFile> Open(const std::string& content) {
  return TensorFile::Open(MemoryFile(content).path()).value();
}

std::string OpenError(const std::string& content) {
  return TensorFile::Open(MemoryFile(content).path()).status().ToString();
}

TEST(TensorFile, AnyRangeOfRowsIsRightInEitherOrderAndByteOrder) {
  std::mt19937 random(1);
  for (const auto& [rows, columns] : {std::pair(1, 7), {7, 1}, {33, 65}, {4500, 35}, {3, 70'000}}) {
    for (int variant = 0; variant < 4; ++variant) {
      const bool fortran = variant % 2 == 1;
      const bool big = variant >= 2;
      std::vector<double> stored(rows * columns);
      for (int i = 0; i < rows * columns; ++i) {
        stored[fortran ? i % columns * rows + i / columns : i] = i;
      }
      std::string data = Bytes(stored);
      for (size_t i = 0; big && i < data.size(); i += 8) std::reverse(&data[i], &data[i + 8]);
      const std::string shape = "(" + std::to_string(rows) + ", " + std::to_string(columns) + ")";
      const auto file = Open(NpyBytes(NpyDict(big ? ">f8" : "<f8", shape, fortran), data));

      const int first = random() % (rows / 2 + 1);
      const int count = rows - first - random() % std::min(rows - first, 3);
      std::vector<float> expected(count * columns);
      std::iota(expected.begin(), expected.end(), first * columns);
      std::vector<float> got(expected.size());
      ASSERT_TRUE(file->ReadRows(first, count, DType::kF32, got.data()).ok());
      EXPECT_TRUE(got == expected) << shape << ", variant " << variant;
    }
  }
}

TEST(TensorFile, IntegersWidenBySign) {
  const std::string data = Bytes<int32_t>({-1, 7});
  int64_t got[2];
  ASSERT_TRUE(Open(NpyBytes(NpyDict("<i4", "(2,)"), data))->ReadRows(0, 1, DType::kI64, got).ok());
  EXPECT_THAT(got, ElementsAre(-1, 7));
  ASSERT_TRUE(Open(NpyBytes(NpyDict("<u4", "(2,)"), data))->ReadRows(0, 1, DType::kI64, got).ok());
  EXPECT_THAT(got, ElementsAre(UINT32_MAX, 7));
}

TEST(TensorFile, AFiniteValueThatDoesNotFitIsLocated) {
  const std::string data = Bytes<double>({INFINITY, NAN, 65519, 1e39, 0, 0});
  float out[6];
  const auto error = [&](bool fortran, DType as) {
    return Open(NpyBytes(NpyDict("<f8", "(2, 3)", fortran), data))
        ->ReadRows(0, 2, as, out)
        .ToString();
  };
  EXPECT_THAT(error(false, DType::kF32), HasSubstr("1e+39 at row 1, column 0 does not fit f32"));
  EXPECT_THAT(error(true, DType::kF16), HasSubstr("1e+39 at row 1, column 1 does not fit f16"));
  EXPECT_THAT(error(false, DType::kI64), HasSubstr("holds f64; expected i64"));
}

TEST(TensorFile, RoundingToZerosIsFoundInTheMatrixOrInARow) {
  const auto open = [](const std::vector<double>& values) {
    return Open(NpyBytes(NpyDict("<f8", "(3, 2)"), Bytes<double>(values)));
  };
  EXPECT_TRUE(open({0, -0.0, 0, 0, 0, 0})->CheckSurvivesRounding(DType::kF16).ok());
  const auto tiny = open({0, 0, 0, -1e-9, 0, 0});
  EXPECT_TRUE(tiny->CheckSurvivesRounding(DType::kBF16).ok());
  EXPECT_THAT(tiny->CheckSurvivesRounding(DType::kF16).ToString(), HasSubstr("only zeros"));

  const auto mixed = open({1, 1e-9, 0, 0, 1e-300, 0});
  EXPECT_TRUE(mixed->CheckSurvivesRounding(DType::kF16).ok());
  uint16_t rounded[6];
  ASSERT_TRUE(mixed->ReadRows(0, 3, DType::kF16, rounded).ok());
  EXPECT_TRUE(mixed->CheckRowsSurvivedRounding(0, 2, DType::kF16, rounded).ok());
  EXPECT_THAT(mixed->CheckRowsSurvivedRounding(1, 2, DType::kF16, rounded + 2).ToString(),
              HasSubstr("only zeros of row 2"));
}

TEST(TensorFile, AFileThatShrinksIsAnError) {
  const MemoryFile file(NpyBytes(NpyDict("<f4", "(2,)"), "12345678"));
  const auto tensor = TensorFile::Open(file.path()).value();
  ASSERT_EQ(truncate(file.path().c_str(), 10), 0);
  float out[2];
  EXPECT_THAT(tensor->ReadRows(0, 1, DType::kF32, out).ToString(), HasSubstr("was truncated"));
}

TEST(TensorFile, EveryPrefixOfAFileIsCalledTruncated) {
  for (const std::string& whole :
       {NpyBytes(NpyDict("<f2", "(2, 2)"), "12345678"),
        SafetensorsBytes(R"({"w":{"dtype":"F16","shape":[4],"data_offsets":[0,8]}})",
                         "12345678")}) {
    EXPECT_EQ(OpenError(whole), "OK");
    for (size_t size = 2; size < whole.size(); ++size) {
      EXPECT_THAT(OpenError(whole.substr(0, size)), HasSubstr("truncated")) << size;
    }
  }
}

TEST(Npy, ReadsHeadersFromOtherWriters) {
  const auto file = Open(
      NpyBytes(R"({ "shape" : ( 1L , 2L ), "fortran_order":False,"descr":"=f4"})", "12345678"));
  EXPECT_THAT(file->shape(), ElementsAre(1, 2));
  EXPECT_EQ(file->dtype(), DType::kF32);
}

TEST(Npy, NamesWhatIsWrongWithAHeader) {
  const auto error = [](const std::string& header) { return OpenError(NpyBytes(header, "")); };
  EXPECT_THAT(error(NpyDict("<f4", "(-1, 2)")), HasSubstr("negative size"));
  EXPECT_THAT(error(NpyDict("<f4", "(4294967296, 4294967296)")), HasSubstr("overflows"));
  EXPECT_THAT(error(NpyDict("<f4", "(99999999999999999999,)")), HasSubstr("damaged"));
  EXPECT_THAT(error("{'descr': '<f4', 'shape': (0,)}"), HasSubstr("damaged"));
  EXPECT_THAT(error(NpyDict("\033[2J", "(0,)")), HasSubstr("'\\x1b[2J'"));
  EXPECT_THAT(OpenError(NpyBytes("{}", "", 4)), HasSubstr("version 4"));
  EXPECT_THAT(OpenError(NpyBytes(std::string(2 << 20, ' '), "", 2)), HasSubstr("the limit is"));
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const auto error = [](const std::string& entry) {
    return OpenError(SafetensorsBytes(R"({"w":)" + entry + "}", "12345678"));
  };
  EXPECT_THAT(error(R"({"dtype":"F16","shape":[3],"data_offsets":[0,8]})"),
              HasSubstr("needs 6 bytes, but its data_offsets give 8"));
  for (const char* entry : {
           R"({"dtype":"F16","shape":[-4],"data_offsets":[0,8]})",
           R"({"dtype":"F16","shape":[4.5],"data_offsets":[0,8]})",
           R"({"dtype":"F16","shape":[[4]],"data_offsets":[0,8]})",
           R"({"dtype":"F16","shape":[4],"data_offsets":[8,0]})",
           R"({"dtype":"F16","shape":[4],"data_offsets":[0,18446744073709551615]})",
           R"({"dtype":"F16","shape":[4]})",
           R"({"dtype":16,"shape":[4],"data_offsets":[0,8]})",
           "7",
       }) {
    EXPECT_THAT(error(entry), HasSubstr("damaged")) << entry;
  }
  EXPECT_THAT(OpenError(SafetensorsBytes(R"({"__metadata__":{}})", "")), HasSubstr("no tensors"));
  EXPECT_THAT(OpenError(LittleEndian(1U << 31, 8) + "{}"), HasSubstr("the limit is"));
}

// Its first two bytes are then those of a pickle.
TEST(Safetensors, AHeaderOf640BytesIsRead) {
  std::string header = R"({"w":{"dtype":"BF16","shape":[4],"data_offsets":[0,8]}})";
  header.resize(0x280, ' ');
  EXPECT_EQ(Open(SafetensorsBytes(header, "12345678"))->dtype(), DType::kBF16);
}

}  // namespace
}  // namespace warpline
