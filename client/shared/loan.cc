#include "client/shared/loan.h"

#include <cstring>
#include <utility>

#include "proto/codec.h"

namespace warpline::client {

v1::SharedBytes Loan::Part::Where() const {
  v1::SharedBytes where;
  where.set_region(region->number);
  where.set_offset(user ? start - user->start() : 0);
  where.set_length(bytes);
  return where;
}

Loan::~Loan() {
  const bool answered = lease_.idle();
  for (Part& part : parts_) {
    if (part.spare != nullptr) {
      memory_.GiveBack(std::move(part.spare), /*reusable=*/answered);
    } else if (part.result != nullptr && !answered) {
      part.user->Detach(part.start, part.bytes);
    }
  }
}

std::optional<v1::SharedBytes> Loan::Input(const absl::Cord& bytes) {
  const auto flat = bytes.TryFlat();
  const Part* part = Lend(flat ? flat->data() : nullptr, static_cast<int64_t>(bytes.size()));
  if (part == nullptr) return std::nullopt;
  if (part->spare != nullptr) CopyBytes(bytes, part->start);
  return part->Where();
}

std::optional<v1::SharedBytes> Loan::Output(void* data, int64_t bytes) {
  Part* part = Lend(data, bytes);
  if (part == nullptr) return std::nullopt;
  part->result = static_cast<std::byte*>(data);
  return part->Where();
}

absl::Status Loan::Settle(absl::Status status) {
  for (const Part& part : parts_) {
    if (absl::IsFailedPrecondition(status) && memory_.link()->Lost(part.epoch)) {
      return MarkRetryable(absl::AbortedError("the server lost this client's shared memory"));
    }
    if (!status.ok() || part.result == nullptr) continue;
    if (part.spare != nullptr) {
      std::memcpy(part.result, part.start, part.bytes);
    } else if (part.user->region() != part.region) {
      return MarkRetryable(
          absl::AbortedError("another call's failure detached the result's memory"));
    }
  }
  return status;
}

Loan::Part* Loan::Lend(const void* data, int64_t bytes) {
  if (memory_.link() == nullptr || bytes < SharedMemory::kLeastBytes) return nullptr;
  Part part{.user = memory_.FindUserBlock(data, bytes), .bytes = bytes};
  if (part.user != nullptr && Register(*part.user, part)) {
    part.start = static_cast<std::byte*>(const_cast<void*>(data));
    return &parts_.emplace_back(std::move(part));
  }
  part.user = nullptr;
  part.spare = memory_.TakeSpare(bytes);
  if (part.spare == nullptr) return nullptr;
  if (!Register(*part.spare, part)) {
    memory_.GiveBack(std::move(part.spare), /*reusable=*/true);
    return nullptr;
  }
  part.start = part.spare->start();
  return &parts_.emplace_back(std::move(part));
}

bool Loan::Register(const Block& block, Part& part) {
  part.region = block.region();
  if (part.region == nullptr) return false;
  const std::optional<RegionLink::Epoch> epoch =
      memory_.link()->Add(call_, lease_.replica(), part.region->number, part.region->file.get());
  part.epoch = epoch.value_or(0);
  return epoch.has_value();
}

}  // namespace warpline::client
