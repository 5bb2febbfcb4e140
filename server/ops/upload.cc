#include "server/ops/upload.h"

#include <openssl/evp.h>

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "tensor/status_macros.h"

namespace warpline::server {

// The id of weights, as TensorInfo.id defines it.
class ContentHash {
 public:
  explicit ContentHash(const Matrix& matrix) {
    EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr);
    const std::string prefix = absl::StrCat(DTypeName(matrix.dtype), " ", Dimensions(matrix), "\n");
    Add(prefix.data(), prefix.size());
  }

  void Add(const void* bytes, size_t size) { EVP_DigestUpdate(state_.get(), bytes, size); }

  std::string Id() {
    unsigned char digest[EVP_MAX_MD_SIZE];
    EVP_DigestFinal_ex(state_.get(), digest, nullptr);
    return absl::BytesToHexString({reinterpret_cast<const char*>(digest), 16});
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

namespace {

constexpr int64_t kHalfBytes = 2;

// A job that hashes has at most this many elements. That fits one launch, which keeps their order.
constexpr int64_t kHashedElements = int64_t{1} << 20;
static_assert(kHashedElements * kHalfBytes <= kLaunchBytes);

// Its rows are single elements. `target` and `hash` may each be null.
class WriteJob : public Job {
 public:
  WriteJob(Operand part, DType stored, std::shared_ptr<const Weights> target,
           std::shared_ptr<ContentHash> hash)
      : Job({.operation = "write", .variant = {reinterpret_cast<intptr_t>(this)}},
            part.data.size() / ElementBytes(part.dtype), {.input = kHalfBytes}),
        part_(std::move(part)),
        stored_(stored),
        target_(std::move(target)),
        hash_(std::move(hash)) {}

  std::vector<Command> Stage(Batch& batch, const Buffers& buffers) override {
    Piece& piece = batch.pieces.front();  // The only one, since no other job has this key.
    const int64_t bytes = piece.rows * kHalfBytes;
    piece.status = part_.CopyElements(piece.first, piece.rows, stored_, buffers.input.host);
    if (hash_ != nullptr) hash_->Add(buffers.input.host, bytes);
    std::vector<Command> copies;
    if (target_ == nullptr || !piece.status.ok()) return copies;
    for (std::byte* start : target_->data) {
      copies.emplace_back(Copy{buffers.input.host,
                               start + (part_.first_element + piece.first) * kHalfBytes, bytes});
    }
    return copies;
  }

  void Collect(Batch& /*batch*/, const Buffers& /*buffers*/) override {}

 private:
  const Operand part_;
  const DType stored_;
  const std::shared_ptr<const Weights> target_;
  const std::shared_ptr<ContentHash> hash_;
};

}  // namespace

absl::StatusOr<UploadShape> CheckHeader(const v1::TensorHeader& header) {
  WARPLINE_ASSIGN_OR_RETURN(const DType sent, CheckDType("header", header.dtype(), kFloatTypes));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix matrix, CheckMatrix("header", sent, header.shape()));
  std::vector<DType> choices = {sent};
  if (sent == DType::kF32) choices = {DType::kF16, DType::kBF16};
  DType stored = choices.front();
  if (header.store_as() != v1::D_TYPE_UNSPECIFIED) {
    WARPLINE_ASSIGN_OR_RETURN(stored, CheckDType("header.store_as", header.store_as(), choices));
  }
  return UploadShape{matrix, {stored, matrix.rows, matrix.columns}};
}

void Describe(const std::string& id, const Matrix& matrix, v1::TensorInfo& info) {
  info.set_id(id);
  info.set_dtype(static_cast<v1::DType>(matrix.dtype));
  info.add_shape(matrix.rows);
  info.add_shape(matrix.columns);
}

void Describe(const StoredWeights& stored, v1::TensorInfo& info) {
  Describe(stored.id, *stored.weights, info);
  for (const std::string& name : stored.names) info.add_names(name);
}

std::shared_ptr<Job> MakeWriteJob(Operand part, std::shared_ptr<const Weights> target) {
  const DType stored = target->dtype;
  return std::make_shared<WriteJob>(std::move(part), stored, std::move(target), nullptr);
}

absl::StatusOr<Work> WriteTemporary(const v1::WriteTemporary& request, const OpContext& context) {
  WARPLINE_ASSIGN_OR_RETURN(const auto temporary, context.catalog.FindTemporary(request.id()));
  WARPLINE_RETURN_IF_ERROR(context.admit(0));
  const absl::Cord data = context.attachments.Get(request.data());
  const int64_t offset = request.offset();
  const auto bytes = static_cast<int64_t>(data.size());
  WARPLINE_RETURN_IF_ERROR(temporary->Claim(offset, bytes));
  // Settles the claim when the request is over, however it ends.
  const std::shared_ptr<bool> written(new bool(false), [=](const bool* outcome) {
    temporary->Settle(offset, bytes, *outcome);
    delete outcome;
  });
  const Matrix& sent = temporary->sent();
  const Operand part{sent, "data", data, offset / ElementBytes(sent.dtype)};
  return Work{{MakeWriteJob(part, temporary->weights())}, [written] {
                *written = true;
                return Reply{};
              }};
}

absl::StatusOr<std::unique_ptr<Upload>> Upload::Begin(const v1::TensorHeader& header,
                                                      const OpContext& context) {
  WARPLINE_ASSIGN_OR_RETURN(const UploadShape shape, CheckHeader(header));
  WeightStore& store = context.catalog.store();
  absl::StatusOr<Room> room =
      context.catalog.Reserve(context.connection, shape.stored, Arena::End::kLow);
  // Repeating an upload must succeed even when the first one filled the store.
  const auto alike = [&](const StoredWeights& other) { return *other.weights == shape.stored; };
  if (!room.ok() && std::ranges::none_of(store.List(), alike)) return room.status();
  return std::make_unique<Upload>(store, shape, std::move(room));
}

Upload::Upload(WeightStore& store, const UploadShape& shape, absl::StatusOr<Room> room)
    : store_(store),
      shape_(shape),
      room_(std::move(room)),
      hash_(std::make_shared<ContentHash>(shape.stored)) {}

absl::StatusOr<std::vector<std::shared_ptr<Job>>> Upload::Append(absl::Cord bytes) {
  received_ += static_cast<int64_t>(bytes.size());
  if (received_ > shape_.sent.bytes()) return CheckComplete();
  pending_.Append(std::move(bytes));
  const int64_t width = ElementBytes(shape_.sent.dtype);
  std::vector<std::shared_ptr<Job>> jobs;
  while (static_cast<int64_t>(pending_.size()) >= width) {
    const auto left = static_cast<int64_t>(pending_.size());
    const int64_t size = std::min(left / width, kHashedElements) * width;
    Operand part{shape_.sent, "data", pending_.Subcord(0, size), (received_ - left) / width};
    pending_.RemovePrefix(size);
    jobs.push_back(std::make_shared<WriteJob>(std::move(part), shape_.stored.dtype,
                                              room_.ok() ? room_->weights : nullptr, hash_));
  }
  return jobs;
}

absl::Status Upload::CheckComplete() const {
  if (received_ == shape_.sent.bytes()) return absl::OkStatus();
  return Invalid("data: shape ", Dimensions(shape_.sent), " of ", DTypeName(shape_.sent.dtype),
                 " needs ", shape_.sent.bytes(), " bytes, got ", received_);
}

absl::StatusOr<StoredWeights> Upload::Publish(const std::string& name) {
  const std::string id = hash_->Id();
  std::shared_ptr<const Weights> weights = room_.ok() ? room_->weights : store_.Find(id);
  if (weights == nullptr) return room_.status();
  return store_.Publish(id, std::move(weights), name);
}

}  // namespace warpline::server
