#include "server/ops/upload.h"

#include <openssl/evp.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/escaping.h"
#include "tensor/status_macros.h"

namespace warpline::server {

// The id of weights, as TensorInfo.id defines it.
class ContentHash {
 public:
  explicit ContentHash(const UploadHeader& header) {
    EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr);
    const WeightsShape& shape = header.stored;
    const auto bits = [](float value) {
      return absl::Hex(std::bit_cast<uint32_t>(value), absl::kZeroPad8);
    };
    std::string text = absl::StrCat(DTypeName(shape.dtype), " ", Dimensions(shape));
    if (shape.has_bias) text += " bias";
    if (shape.scale != 1) absl::StrAppend(&text, " scale=", bits(shape.scale));
    if (shape.soft_cap != 0) absl::StrAppend(&text, " soft_cap=", bits(shape.soft_cap));
    text += "\n";
    Add(text.data(), text.size());
    for (const absl::string_view chunk : header.bias.Chunks()) Add(chunk.data(), chunk.size());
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

// A job that hashes has at most this many elements. That fits one launch, which keeps their order.
constexpr int64_t kHashedElements = int64_t{1} << 20;
static_assert(kHashedElements * ElementBytes(DType::kF16) <= kLaunchBytes);

// Its rows are single elements of the matrix or the bias, which begins `start` bytes into `target`.
// `target` and `hash` may each be null.
class WriteJob : public Job {
 public:
  WriteJob(Operand part, DType stored, std::shared_ptr<const Weights> target,
           std::shared_ptr<ContentHash> hash, int64_t start = 0)
      : Job({.operation = "write", .variant = {reinterpret_cast<intptr_t>(this)}},
            part.data.size() / ElementBytes(part.dtype), {.input = ElementBytes(stored)}),
        part_(std::move(part)),
        stored_(stored),
        target_(std::move(target)),
        hash_(std::move(hash)),
        start_(start) {}

  std::vector<Command> Stage(Batch& batch, const Buffers& buffers) override {
    Piece& piece = batch.pieces.front();  // The only one, since no other job has this key.
    const int64_t bytes = piece.rows * ElementBytes(stored_);
    const std::byte* from = buffers.input.host;
    if (part_.data.shared() != nullptr && part_.dtype == stored_ && hash_ == nullptr) {
      from = part_.data.shared() + piece.first * ElementBytes(stored_);
    } else {
      piece.status = Gather(piece, buffers.input.host);
    }
    std::vector<Command> copies;
    if (target_ == nullptr || !piece.status.ok()) return copies;
    const int64_t offset = start_ + (part_.first_element + piece.first) * ElementBytes(stored_);
    for (int device = 0; device < target_->devices(); ++device) {
      copies.emplace_back(Copy{from, target_->data(device) + offset, bytes});
    }
    return copies;
  }

  void Collect(Batch& /*batch*/, const Buffers& /*buffers*/) override {}

 private:
  absl::Status Gather(const Piece& piece, std::byte* host) const {
    WARPLINE_ASSIGN_OR_RETURN(const Rounding rounding,
                              part_.CopyElements(piece.first, piece.rows, stored_, host));
    if (hash_ != nullptr) hash_->Add(host, piece.rows * ElementBytes(stored_));
    if (target_ != nullptr && rounding.had_values) target_->NoteRounded(rounding.kept_values);
    return absl::OkStatus();
  }

  const Operand part_;
  const DType stored_;
  const std::shared_ptr<const Weights> target_;
  const std::shared_ptr<ContentHash> hash_;
  const int64_t start_;
};

}  // namespace

Jobs JobsToPrepare(WeightStore& store, const UploadHeader& header,
                   std::shared_ptr<const Weights> target) {
  Jobs jobs = store.JobsToPlace(target->range());
  if (header.stored.has_bias) {
    const Operand bias{{DType::kF32, 1, header.stored.rows}, "bias", Payload(header.bias)};
    jobs.push_back(std::make_shared<WriteJob>(bias, DType::kF32, std::move(target), nullptr,
                                              header.stored.bias_offset()));
  }
  return jobs;
}

std::shared_ptr<Job> MakeWriteJob(Operand part, std::shared_ptr<const Weights> target) {
  const DType stored = target->dtype;
  return std::make_shared<WriteJob>(std::move(part), stored, std::move(target), nullptr);
}

Upload::Upload(WeightStore& store, const UploadHeader& header,
               absl::StatusOr<std::shared_ptr<Weights>> room)
    : store_(store),
      header_(header),
      room_(std::move(room)),
      hash_(std::make_shared<ContentHash>(header)) {}

Jobs Upload::Start() { return room_.ok() ? JobsToPrepare(store_, header_, *room_) : Jobs(); }

absl::StatusOr<Jobs> Upload::Append(absl::Cord bytes) {
  received_ += static_cast<int64_t>(bytes.size());
  if (received_ > header_.sent.bytes()) return CheckComplete();
  pending_.Append(std::move(bytes));
  const int64_t width = ElementBytes(header_.sent.dtype);
  Jobs jobs;
  while (static_cast<int64_t>(pending_.size()) >= width) {
    const auto left = static_cast<int64_t>(pending_.size());
    const int64_t size = std::min(left / width, kHashedElements) * width;
    Operand part{header_.sent, "data", Payload(pending_.Subcord(0, size)),
                 (received_ - left) / width};
    pending_.RemovePrefix(size);
    jobs.push_back(std::make_shared<WriteJob>(std::move(part), header_.stored.dtype,
                                              room_.value_or(nullptr), hash_));
  }
  return jobs;
}

absl::Status Upload::CheckComplete() const { return CheckSize("data", header_.sent, received_); }

absl::StatusOr<StoredWeights> Upload::Publish(const WeightStore::Naming& naming) {
  if (room_.ok()) WARPLINE_RETURN_IF_ERROR((*room_)->CheckNotRoundedAway("data"));
  return store_.Publish(hash_->Id(), room_, naming);
}

}  // namespace warpline::server
