#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/matrix.h"
#include "client/cli/matrix_file.h"
#include "client/cli/output_file.h"
#include "client/cli/slabs.h"
#include "client/weights/head_file.h"
#include "tensor/file/checkpoint.h"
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

// The server's advice names a field of the request, which the user knows as a flag.
absl::Status NameTheFlag(const absl::Status& status) {
  if (!absl::StrContains(status.message(), "result_dtype")) return status;
  return {status.code(), absl::StrCat(status.message(), " (pass --f32-result)")};
}

struct Multiplication {
  const GemmFlags& flags;
  OutputFile& out;
  std::shared_ptr<const TensorFile> a;
  DType dtype;  // Of the operands, once they are rounded.
  Weights b;
};

// Sets `exposed` once some of the result is out for good.
absl::Status WriteProduct(const Remote& remote, const Multiplication& job, bool& exposed) {
  WARPLINE_ASSIGN_OR_RETURN(const MatrixReader a,
                            ReadAs(remote, job.a, job.dtype, MustSurvive::kEachRow));
  const int64_t n = job.b.info().rows;
  const bool safetensors = job.out.destination().safetensors;
  const DType result = job.flags.f32_result ? DType::kF32 : a.dtype;
  // Infinity is a fair answer only in a type that the user chose.
  const bool we_chose_type = !job.flags.f32_result && !job.flags.dtype && !IsHalf(job.a->dtype());
  const bool widen = result == DType::kBF16 && !safetensors;
  if (widen) {
    Note(
        "NumPy has no bf16, so the result is saved as f32 with the same values; a .safetensors "
        "file keeps bf16");
  }
  const DType saved = widen ? DType::kF32 : result;
  std::vector<int64_t> shape = job.a->shape();
  if (shape.size() == 1) shape = {1, n};
  shape.back() = n;
  WARPLINE_RETURN_IF_ERROR(TensorBytes(saved, shape).status());

  OutputFile& out = job.out;
  WARPLINE_RETURN_IF_ERROR(out.Start());
  const auto multiply = [&](Slab slab) -> absl::StatusOr<Matrix> {
    WARPLINE_ASSIGN_OR_RETURN(const Matrix rows, Matrix::Read(a, slab.first, slab.rows));
    Matrix c(result, slab.rows, n);
    const GemmArgs args = {.a = rows.view(),
                           .weights = job.b,
                           .c = c.mutable_view(),
                           .first_row = static_cast<uint64_t>(slab.first),
                           .refuse_overflow = we_chose_type};
    WARPLINE_RETURN_IF_ERROR(NameTheFlag(remote.client.Gemm(args, remote.call).status()));
    return widen ? Widened(c) : std::move(c);
  };
  // The header waits for the first rows, so that an early failure writes nothing to a pipe.
  std::string header = safetensors ? SafetensorsHeader("c", saved, shape) : NpyHeader(saved, shape);
  const auto write = [&](const Matrix& c) {
    WARPLINE_RETURN_IF_ERROR(out.Write(std::exchange(header, {})));
    exposed = out.exposed();
    return out.Write({static_cast<const char*>(c.view().data), static_cast<size_t>(c.bytes())});
  };
  const int64_t row_bytes = a.columns * ElementBytes(a.dtype) + n * ElementBytes(saved);
  WARPLINE_RETURN_IF_ERROR(ForEachSlab("gemm", a.rows, row_bytes, multiply, write));
  return out.Commit();
}

}  // namespace

absl::Status Gemm(const RemoteOptions& options, const GemmFlags& flags) {
  WARPLINE_ASSIGN_OR_RETURN(const auto a_file, OpenFloats(flags.a, Rank::kAny));
  const TensorInfo a = AsRequested(*a_file, flags);
  const TlsOptions tls = options.client.tls.value_or(TlsOptions());
  std::vector<InputPath> inputs = {{"--a", a_file->path()},
                                   {"--tls-ca", tls.ca},
                                   {"--tls-cert", tls.cert},
                                   {"--tls-key", tls.key}};
  std::shared_ptr<const TensorFile> b_file;
  PutOptions steps;  // A checkpoint's head may have a bias, a scale and a soft cap.
  DType b_dtype = DType::kF16;
  if (!flags.b.empty()) {
    WARPLINE_ASSIGN_OR_RETURN(client::HeadFile head, client::HeadFile::Open(flags.b, {}));
    b_file = head.matrix;
    steps = std::move(head.put);
    const TensorInfo b = AsRequested(*b_file, flags);
    WARPLINE_ASSIGN_OR_RETURN(b_dtype, CheckProduct({"a", a, "b", b}));
    NoteIfSwapped(a, b);
    inputs.push_back({"--b", b_file->path()});
  }
  for (const std::string& path : CheckpointFiles(flags.a)) inputs.push_back({"--a", path});
  for (const std::string& path : CheckpointFiles(flags.b)) inputs.push_back({"--b", path});
  WARPLINE_ASSIGN_OR_RETURN(const Destination destination, Destination::Resolve(flags.out, inputs));
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  OutputFile out(destination);
  if (b_file == nullptr) {
    return remote.WithWeights(flags.weights, [&](const Weights& b, bool& exposed) {
      WARPLINE_ASSIGN_OR_RETURN(const DType dtype, CheckProduct({"a", a, "weights", b.info()}));
      return WriteProduct(remote, {flags, out, a_file, dtype, b}, exposed);
    });
  }
  WARPLINE_ASSIGN_OR_RETURN(MatrixReader reader,
                            ReadAs(remote, b_file, b_dtype, MustSurvive::kTheMatrix));
  WARPLINE_ASSIGN_OR_RETURN(const Weights b,
                            remote.client.Temporary(std::move(reader), std::move(steps)));
  bool exposed = false;
  return WriteProduct(remote, {flags, out, a_file, b_dtype, b}, exposed);
}

}  // namespace warpline::cli
