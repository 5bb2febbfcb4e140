#include "server/ops/preload.h"

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "server/ops/weights_messages.h"
#include "tensor/file/tensor_file.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

constexpr int64_t kReadBytes = int64_t{8} << 20;

absl::Status RunAndWait(Engine& engine, const Jobs& jobs) {
  for (const auto& job : jobs) {
    const auto outcome = std::make_shared<std::promise<absl::Status>>();
    engine.Submit(job, Clock::time_point::max(), [outcome](absl::Status status, const Timing&) {
      outcome->set_value(std::move(status));
    });
    WARPLINE_RETURN_IF_ERROR(outcome->get_future().get());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredWeights> Preload(const std::string& name, const std::string& file,
                                      WeightStore& store, Engine& engine) {
  WARPLINE_ASSIGN_OR_RETURN(const auto tensor, TensorFile::Open(file));
  if (!tensor->is_float()) {
    return absl::InvalidArgumentError(absl::StrCat(file, ": holds integers (",
                                                   DTypeName(tensor->dtype()),
                                                   "); expected f16, bf16, f32 or f64"));
  }
  v1::TensorHeader header;
  header.set_dtype(
      static_cast<v1::DType>(tensor->dtype() == DType::kF64 ? DType::kF32 : tensor->dtype()));
  for (const int64_t size : tensor->shape()) header.add_shape(size);
  WARPLINE_ASSIGN_OR_RETURN(const UploadShape shape, CheckHeader(header));
  WARPLINE_ASSIGN_OR_RETURN(auto weights, store.Reserve(shape.stored, Arena::End::kLow));
  Upload upload(store, shape, std::move(weights));
  WARPLINE_RETURN_IF_ERROR(RunAndWait(engine, upload.Start()));

  const Matrix& sent = shape.sent;
  const int64_t step = kReadBytes / std::max<int64_t>(sent.row_bytes(), 1);
  for (int64_t first = 0; first < sent.rows; first += step) {
    const int64_t rows = std::min(step, sent.rows - first);
    std::string bytes(rows * sent.row_bytes(), '\0');
    WARPLINE_RETURN_IF_ERROR(tensor->ReadRows(first, rows, sent.dtype, bytes.data()));
    WARPLINE_ASSIGN_OR_RETURN(const auto jobs, upload.Append(absl::Cord(std::move(bytes))));
    WARPLINE_RETURN_IF_ERROR(RunAndWait(engine, jobs));
  }
  return upload.Publish({name, /*preloaded=*/true});
}

}  // namespace warpline::server
