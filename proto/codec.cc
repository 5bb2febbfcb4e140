#include "proto/codec.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"

namespace warpline {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

enum WireType { kVarint, kFixed64, kLengthDelimited, kStartGroup, kEndGroup, kFixed32 };

// Walks the fields of one message, and keeps the bytes that it has passed in `text`.
class FieldReader {
 public:
  explicit FieldReader(const absl::Cord& wire) : next_(wire.char_begin()), left_(wire.size()) {}

  bool done() const { return left_ == 0; }

  std::optional<uint64_t> Varint(int max_bytes, std::string& text) {
    uint64_t value = 0;
    for (int i = 0; i < max_bytes && left_ > 0; ++i) {
      const char byte = *next_;
      ++next_;
      --left_;
      text.push_back(byte);
      value |= static_cast<uint64_t>(byte & 0x7f) << (7 * i);
      if ((byte & 0x80) == 0) return value;
    }
    return std::nullopt;
  }

  std::optional<absl::Cord> Take(uint64_t bytes) {
    if (bytes > left_) return std::nullopt;
    left_ -= bytes;
    return bytes == 0 ? absl::Cord() : absl::Cord::AdvanceAndRead(&next_, bytes);
  }

 private:
  absl::Cord::CharIterator next_;
  size_t left_;
};

// Copies a serialised message with the content of each `bytes` field replaced. All else passes
// through untouched, so protobuf still decides on order, repeats, oneofs and unknown fields.
class Rewriter {
 public:
  Rewriter(absl::FunctionRef<absl::Cord(absl::Cord)> replace, size_t max_fields)
      : replace_(replace), fields_left_(max_fields) {}

  bool out_of_fields() const { return fields_left_ == 0; }

  // Packed floats, which take no more room once they are parsed.
  size_t float_bytes() const { return float_bytes_; }

  // Recursion is as deep as the schema, in which no message contains itself.
  std::optional<absl::Cord> Rewrite(const absl::Cord& wire, const Descriptor& type) {
    absl::Cord out;
    FieldReader reader(wire);
    int open_groups = 0;
    while (!reader.done()) {
      if (--fields_left_ == 0) return std::nullopt;
      std::string text;
      const std::optional<uint64_t> tag = reader.Varint(5, text);
      if (!tag) return std::nullopt;
      std::optional<absl::Cord> value = absl::Cord();
      switch (*tag & 7) {
        case kVarint:
          if (!reader.Varint(10, text)) return std::nullopt;
          break;
        case kFixed64:
          value = reader.Take(8);
          break;
        case kFixed32:
          value = reader.Take(4);
          break;
        case kStartGroup:
          ++open_groups;
          break;
        case kEndGroup:
          if (--open_groups < 0) return std::nullopt;
          break;
        case kLengthDelimited: {
          const auto number = static_cast<int>(static_cast<uint32_t>(*tag) >> 3);
          value = Delimited(reader, open_groups == 0 ? type.FindFieldByNumber(number) : nullptr);
          if (value) AppendLength(value->size(), text);
          break;
        }
        default:
          return std::nullopt;
      }
      if (!value) return std::nullopt;
      out.Append(text);
      out.Append(*std::move(value));
    }
    return out;
  }

 private:
  std::optional<absl::Cord> Delimited(FieldReader& reader, const FieldDescriptor* field) {
    std::string unused;
    const std::optional<uint64_t> length = reader.Varint(5, unused);
    std::optional<absl::Cord> value = length ? reader.Take(*length) : std::nullopt;
    if (!value || field == nullptr) return value;
    if (field->type() == FieldDescriptor::TYPE_BYTES) return replace_(*std::move(value));
    if (field->type() == FieldDescriptor::TYPE_FLOAT) float_bytes_ += value->size();
    if (field->type() == FieldDescriptor::TYPE_MESSAGE) {
      return Rewrite(*value, *field->message_type());
    }
    return value;
  }

  static void AppendLength(uint64_t length, std::string& text) {
    uint8_t bytes[10];
    text.append(bytes,
                google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(length, bytes));
  }

  absl::FunctionRef<absl::Cord(absl::Cord)> replace_;
  size_t fields_left_;
  size_t float_bytes_ = 0;
};

}  // namespace

std::string Attachments::Add(absl::Cord content) {
  if (content.empty()) return "";
  const auto index = static_cast<uint32_t>(contents_.size());
  contents_.push_back(std::move(content));
  return {reinterpret_cast<const char*>(&index), sizeof(index)};
}

absl::Cord Attachments::Get(const std::string& handle) const {
  if (handle.empty()) return {};
  uint32_t index = 0;
  handle.copy(reinterpret_cast<char*>(&index), sizeof(index));
  return contents_.at(index);
}

absl::StatusOr<Attachments> Decode(const absl::Cord& wire, google::protobuf::Message& message) {
  Attachments attachments;
  const auto detach = [&](absl::Cord bytes) {
    return absl::Cord(attachments.Add(std::move(bytes)));
  };
  Rewriter rewriter(detach, kMaxFields);
  const Descriptor& type = *message.GetDescriptor();
  const std::optional<absl::Cord> plain = rewriter.Rewrite(wire, type);
  if (rewriter.out_of_fields() ||
      (plain && plain->size() > kMaxPlainBytes + rewriter.float_bytes())) {
    return absl::InvalidArgumentError(
        absl::StrCat(type.name(), ": apart from tensor data, a message is limited to ",
                     kMaxPlainBytes, " bytes and ", kMaxFields, " fields; send fewer rows a call"));
  }
  if (!plain || !message.ParseFromString(std::string(*plain))) {
    return absl::InvalidArgumentError(
        absl::StrCat("the message is not a valid ", type.full_name()));
  }
  return attachments;
}

absl::Cord Encode(const google::protobuf::Message& message, const Attachments& attachments) {
  const auto attach = [&](const absl::Cord& handle) {
    return attachments.Get(std::string(handle));
  };
  return Rewriter(attach, SIZE_MAX)
      .Rewrite(absl::Cord(message.SerializeAsString()), *message.GetDescriptor())
      .value();
}

void CopyBytes(const absl::Cord& bytes, void* out) {
  auto* next = static_cast<char*>(out);
  for (const absl::string_view chunk : bytes.Chunks()) {
    std::memcpy(next, chunk.data(), chunk.size());
    next += chunk.size();
  }
}

}  // namespace warpline
