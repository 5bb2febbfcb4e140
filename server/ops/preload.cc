#include "server/ops/preload.h"

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/ops/weights_messages.h"
#include "tensor/file/checkpoint_json.h"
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

// The advice for a head that must be described by hand names flags that only `warpline put` has.
absl::Status WithoutClientFlags(const absl::Status& status) {
  absl::string_view cause = status.message();
  if (!absl::ConsumeSuffix(&cause, kDescribeTheHead)) return status;
  return Invalid(
      cause,
      ". If the head is only a matrix, preload that as NAME=PATH:TENSOR. Otherwise start "
      "without it, and upload it with `warpline put PATH:TENSOR --name NAME`, adding "
      "--bias, --scale and --soft-cap as needed");
}

// The header that a client would send.
absl::StatusOr<UploadHeader> HeaderOf(const HeadFiles& head) {
  v1::TensorHeader header;
  Attachments attachments;
  const DType dtype = head.matrix->dtype();
  header.set_dtype(static_cast<v1::DType>(IsHalf(dtype) ? dtype : DType::kF16));
  for (const int64_t size : head.matrix->shape()) header.add_shape(size);
  if (head.scale) header.set_scale(*head.scale);
  if (head.soft_cap) header.set_soft_cap(*head.soft_cap);
  if (head.bias != nullptr) {
    const int64_t count = head.bias->rows() * head.bias->columns();
    std::string bytes(count * sizeof(float), '\0');
    WARPLINE_RETURN_IF_ERROR(head.bias->ReadRows(0, head.bias->rows(), DType::kF32, bytes.data()));
    header.mutable_bias()->set_dtype(v1::D_TYPE_F32);
    header.mutable_bias()->add_shape(count);
    header.mutable_bias()->set_data(attachments.Add(absl::Cord(std::move(bytes))));
  }
  return CheckHeader(header, attachments);
}

}  // namespace

absl::StatusOr<HeadFiles> OpenPreload(const std::string& spec) {
  absl::StatusOr<HeadFiles> opened = OpenHead(spec);
  if (!opened.ok()) return WithoutClientFlags(opened.status());
  HeadFiles head = *std::move(opened);
  if (!head.matrix->is_float()) {
    return Invalid(spec, ": holds integers (", DTypeName(head.matrix->dtype()),
                   "); expected f16, bf16, f32 or f64");
  }
  WARPLINE_RETURN_IF_ERROR(HeaderOf(head).status());
  return head;
}

absl::StatusOr<StoredWeights> Preload(const std::string& name, const HeadFiles& head,
                                      WeightStore& store, Engine& engine) {
  WARPLINE_ASSIGN_OR_RETURN(const UploadHeader header, HeaderOf(head));
  WARPLINE_RETURN_IF_ERROR(head.matrix->CheckSurvivesRounding(header.stored.dtype));
  WARPLINE_ASSIGN_OR_RETURN(auto weights, store.Reserve(header.stored, Arena::End::kLow));
  Upload upload(store, header, std::move(weights));
  WARPLINE_RETURN_IF_ERROR(RunAndWait(engine, upload.Start()));

  const Matrix& sent = header.sent;
  const int64_t step = kReadBytes / std::max<int64_t>(sent.row_bytes(), 1);
  for (int64_t first = 0; first < sent.rows; first += step) {
    const int64_t rows = std::min(step, sent.rows - first);
    std::string bytes(rows * sent.row_bytes(), '\0');
    WARPLINE_RETURN_IF_ERROR(head.matrix->ReadRows(first, rows, sent.dtype, bytes.data()));
    WARPLINE_ASSIGN_OR_RETURN(const Jobs jobs, upload.Append(absl::Cord(std::move(bytes))));
    WARPLINE_RETURN_IF_ERROR(RunAndWait(engine, jobs));
  }
  return upload.Publish({name, /*preloaded=*/true});
}

}  // namespace warpline::server
