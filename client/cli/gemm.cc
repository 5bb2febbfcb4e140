#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/matrix.h"
#include "client/cli/matrix_file.h"
#include "client/cli/output_file.h"
#include "client/cli/slabs.h"
#include "tensor/file/convert.h"
#include "tensor/file/layout.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

// With --dtype, files are rounded to that type whatever they hold.
TensorInfo AsRequested(const TensorFile& file, const GemmFlags& flags) {
  TensorInfo info = Describe(file);
  info.dtype = flags.dtype.value_or(info.dtype);
  return info;
}

// Swapped operands multiply without complaint, so all that we can do is to ask.
void NoteIfSwapped(const TensorInfo& a, const TensorInfo& b) {
  if (a.rows >= a.columns && b.rows < b.columns / 4) {
    Note(absl::StrCat("the result is ", ShapeText({a.rows, b.rows}),
                      "; if --a holds the weights, swap it with --b"));
  }
}

Matrix Widened(const Matrix& matrix) {
  const MatrixView from = matrix.view();
  Matrix wide(DType::kF32, from.rows, from.columns);
  ConvertFloats(from.dtype, from.data, from.rows * from.columns, DType::kF32,
                wide.mutable_view().data);
  return wide;
}

absl::Status WriteProduct(const Remote& remote, const GemmFlags& flags, const MatrixReader& a,
                          const Weights& b, int64_t n) {
  const bool safetensors = absl::EndsWith(flags.out, ".safetensors");
  const DType result = flags.f32_result ? DType::kF32 : a.dtype;
  const bool widen = result == DType::kBF16 && !safetensors;
  if (widen) {
    Note(
        "NumPy has no bf16, so the result is saved as f32 with the same values; a .safetensors "
        "file keeps bf16");
  }
  const DType saved = widen ? DType::kF32 : result;
  WARPLINE_RETURN_IF_ERROR(TensorBytes(saved, {a.rows, n}).status());

  OutputFile out(flags.out);
  WARPLINE_RETURN_IF_ERROR(out.Open());
  WARPLINE_RETURN_IF_ERROR(out.Write(safetensors ? SafetensorsHeader("c", saved, a.rows, n)
                                                 : NpyHeader(saved, a.rows, n)));
  const auto multiply = [&](Slab slab) -> absl::StatusOr<Matrix> {
    WARPLINE_ASSIGN_OR_RETURN(const Matrix rows, Matrix::Read(a, slab.first, slab.rows));
    Matrix c(result, slab.rows, n);
    const GemmArgs args = {.a = rows.view(),
                           .weights = b,
                           .c = c.mutable_view(),
                           .first_row = static_cast<uint64_t>(slab.first)};
    WARPLINE_RETURN_IF_ERROR(remote.client.Gemm(args, remote.call).status());
    return widen ? Widened(c) : std::move(c);
  };
  const auto write = [&](const Matrix& c) {
    return out.Write({static_cast<const char*>(c.view().data), static_cast<size_t>(c.bytes())});
  };
  const int64_t row_bytes = a.columns * ElementBytes(a.dtype) + n * ElementBytes(saved);
  WARPLINE_RETURN_IF_ERROR(ForEachSlab("gemm", a.rows, row_bytes, multiply, write));
  return out.Commit();
}

}  // namespace

absl::Status Gemm(const RemoteOptions& options, const GemmFlags& flags) {
  WARPLINE_ASSIGN_OR_RETURN(const auto a_file, OpenFloats(flags.a));
  Product product = {"a", AsRequested(*a_file, flags), "b"};
  std::shared_ptr<const TensorFile> b_file;
  if (!flags.b.empty()) {
    WARPLINE_ASSIGN_OR_RETURN(b_file, OpenFloats(flags.b));
    product.right = AsRequested(*b_file, flags);
    WARPLINE_RETURN_IF_ERROR(CheckProduct(product).status());
    NoteIfSwapped(product.left, product.right);
  }
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  if (b_file == nullptr) {
    product.right_name = "weights";
    WARPLINE_ASSIGN_OR_RETURN(product.right, remote.FindWeights(flags.weights));
  }
  WARPLINE_ASSIGN_OR_RETURN(const DType dtype, CheckProduct(product));
  WARPLINE_ASSIGN_OR_RETURN(const MatrixReader a, ReadAs(remote, a_file, dtype));
  Weights b(product.right.id);
  if (b_file != nullptr) {
    WARPLINE_ASSIGN_OR_RETURN(MatrixReader reader, ReadAs(remote, b_file, dtype));
    WARPLINE_ASSIGN_OR_RETURN(b, remote.client.Temporary(std::move(reader)));
  }
  return WriteProduct(remote, flags, a, b, product.right.rows);
}

}  // namespace warpline::cli
