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
    if (part_.dtype != stored_) {
      const bool kept = !AllZero(buffers.input.host, piece.rows);
      if (kept || part_.HasNonZero(piece.first, piece.rows)) target_->NoteRounded(kept);
    }
    const int64_t offset = (part_.first_element + piece.first) * kHalfBytes;
    for (int device = 0; device < target_->devices(); ++device) {
      copies.emplace_back(Copy{buffers.input.host, target_->data(device) + offset, bytes});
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

std::shared_ptr<Job> MakeWriteJob(Operand part, std::shared_ptr<const Weights> target) {
  const DType stored = target->dtype;
  return std::make_shared<WriteJob>(std::move(part), stored, std::move(target), nullptr);
}

Upload::Upload(WeightStore& store, const UploadShape& shape,
               absl::StatusOr<std::shared_ptr<Weights>> room)
    : store_(store),
      shape_(shape),
      room_(std::move(room)),
      hash_(std::make_shared<ContentHash>(shape.stored)) {}

Jobs Upload::Start() { return room_.ok() ? store_.JobsToPlace(**room_) : Jobs(); }

absl::StatusOr<Jobs> Upload::Append(absl::Cord bytes) {
  received_ += static_cast<int64_t>(bytes.size());
  if (received_ > shape_.sent.bytes()) return CheckComplete();
  pending_.Append(std::move(bytes));
  const int64_t width = ElementBytes(shape_.sent.dtype);
  Jobs jobs;
  while (static_cast<int64_t>(pending_.size()) >= width) {
    const auto left = static_cast<int64_t>(pending_.size());
    const int64_t size = std::min(left / width, kHashedElements) * width;
    Operand part{shape_.sent, "data", pending_.Subcord(0, size), (received_ - left) / width};
    pending_.RemovePrefix(size);
    jobs.push_back(std::make_shared<WriteJob>(std::move(part), shape_.stored.dtype,
                                              room_.value_or(nullptr), hash_));
  }
  return jobs;
}

absl::Status Upload::CheckComplete() const {
  if (received_ == shape_.sent.bytes()) return absl::OkStatus();
  return Invalid("data: shape ", Dimensions(shape_.sent), " of ", DTypeName(shape_.sent.dtype),
                 " needs ", shape_.sent.bytes(), " bytes, got ", received_);
}

absl::StatusOr<StoredWeights> Upload::Publish(const WeightStore::Naming& naming) {
  if (room_.ok()) WARPLINE_RETURN_IF_ERROR((*room_)->CheckNotRoundedAway("data"));
  return store_.Publish(hash_->Id(), room_, naming);
}

}  // namespace warpline::server
