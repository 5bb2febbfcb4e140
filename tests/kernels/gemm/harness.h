// Runs a product on any back end, with poison around everything it may not touch.
#ifndef WARPLINE_TESTS_KERNELS_GEMM_HARNESS_H_
#define WARPLINE_TESTS_KERNELS_GEMM_HARNESS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/gemm/args.h"
#include "warpline/dtype.h"

namespace warpline::testing {

struct Operand {
  DType dtype;
  int64_t rows;
  int64_t k;
  std::vector<uint16_t> bits;

  // Standard normal values.
  static Operand Random(DType dtype, int64_t rows, int64_t k, uint32_t seed);
  static Operand Of(DType dtype, const std::vector<std::vector<float>>& rows);
  Operand Rows(int64_t first, int64_t count) const;
};

struct ResultLayout {
  bool f32 = false;
  int64_t spare_columns = 0;
  int64_t spare_rows = 0;
};

// A dense result, widened to f32.
struct Product {
  DType dtype;
  int64_t n;
  std::vector<float> values;

  std::vector<uint32_t> Bits() const;
  Product Block(int64_t row, int64_t rows, int64_t column, int64_t columns) const;
};

class GemmBackend {
 public:
  static std::unique_ptr<GemmBackend> Cpu(int threads);
  // Needs a GPU. With cuBLASLt, each shape is planned before it runs.
  static std::unique_ptr<GemmBackend> Cuda(bool use_cublas);

  virtual ~GemmBackend() = default;

  // Fails the test if anything outside the result and its spare rows was written.
  Product Multiply(const Operand& a, const Operand& b, const ResultLayout& layout = {});

 private:
  // The pointers are the host's; `c` has `c_bytes`, all of which must come back.
  virtual void Run(const kernels::GemmArgs& args, int64_t c_bytes) = 0;
};

// Against a float64 product: within the service's tolerance, and within what the arithmetic allows.
void ExpectProduct(const Product& product, const Operand& a, const Operand& b);

}  // namespace warpline::testing

#endif  // WARPLINE_TESTS_KERNELS_GEMM_HARNESS_H_
