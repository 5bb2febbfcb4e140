#include "proto/codec.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>

#include <algorithm>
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

// The field `bundle` of RunRequest and of RunResponse.
constexpr char kBundleTag = 15 << 3 | kLengthDelimited;
// Protobuf's own limit on nesting.
constexpr int kMaxDepth = 100;
// Copying fewer bytes than this is quicker than referring to them.
constexpr size_t kCopyBelowBytes = 256;

absl::Status NotValid(const Descriptor& type) {
  return absl::InvalidArgumentError("the message is not a valid " + std::string(type.full_name()));
}

std::string LengthText(uint64_t length) {
  uint8_t bytes[10];
  return {bytes, google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(length, bytes)};
}

// Reads a serialised message from the front. `end` is where the part being read stops.
class Reader {
 public:
  explicit Reader(const absl::Cord& wire) : lagging_(wire.char_begin()) {}

  size_t position() const { return position_; }

  // Also appends the varint's bytes to `text`, if there is one.
  std::optional<uint64_t> Varint(int max_bytes, size_t end, std::string* text = nullptr) {
    uint64_t value = 0;
    for (int i = 0; i < max_bytes && position_ < end; ++i) {
      const char byte = Next(1).front();
      if (text != nullptr) text->push_back(byte);
      value |= static_cast<uint64_t>(byte & 0x7f) << (7 * i);
      if ((byte & 0x80) == 0) return value;
    }
    return std::nullopt;
  }

  // The length of a field whose content stops by `end`.
  std::optional<size_t> Length(size_t end) {
    const std::optional<uint64_t> length = Varint(5, end);
    return length && *length <= end - position_ ? length : std::nullopt;
  }

  // The message must have this many bytes left.
  absl::Cord Take(size_t bytes) {
    if (bytes == 0) return {};
    CatchUp();
    lagging_position_ = position_ += bytes;
    chunk_ = {};
    return absl::Cord::AdvanceAndRead(&lagging_, bytes);
  }
  void AppendTo(std::string& text, size_t bytes) {
    for (const size_t end = position_ + bytes; position_ < end;) {
      const absl::string_view part = Next(end - position_);
      text.append(part.data(), part.size());
    }
  }

 private:
  // From 1 to `most` bytes.
  absl::string_view Next(size_t most) {
    if (chunk_.empty()) {
      CatchUp();
      chunk_ = absl::Cord::ChunkRemaining(lagging_);
    }
    const absl::string_view part(chunk_.data(), std::min(most, chunk_.size()));
    chunk_.remove_prefix(part.size());
    position_ += part.size();
    return part;
  }

  void CatchUp() {
    absl::Cord::Advance(&lagging_, position_ - lagging_position_);
    lagging_position_ = position_;
  }

  // Moving a Cord's iterator is slow, so it is done once for each chunk.
  absl::Cord::CharIterator lagging_;
  size_t lagging_position_ = 0;
  absl::string_view chunk_;  // What is left of the one that `position_` is in, or nothing.
  size_t position_ = 0;
};

// A serialised message in the making: text, with long contents to be spliced in.
class Output {
 public:
  struct Mark {
    size_t text;
    size_t splices;
    size_t spliced_bytes;
  };

  Output() { text_.reserve(kCopyBelowBytes); }

  std::string& text() { return text_; }
  Mark mark() const { return {text_.size(), splices_.size(), spliced_bytes_}; }

  void Append(absl::Cord content) {
    if (content.size() < kCopyBelowBytes) {
      text_ += std::string(content);
      return;
    }
    spliced_bytes_ += content.size();
    splices_.emplace_back(text_.size(), std::move(content));
  }

  // Puts the length of all that came after `start` in front of it.
  void InsertLength(const Mark& start) {
    const std::string length =
        LengthText(text_.size() - start.text + spliced_bytes_ - start.spliced_bytes);
    text_.insert(start.text, length);
    for (size_t i = start.splices; i < splices_.size(); ++i) splices_[i].first += length.size();
  }

  absl::Cord Join() {
    absl::Cord whole;
    size_t done = 0;
    for (auto& [position, content] : splices_) {
      whole.Append(absl::string_view(text_).substr(done, position - done));
      whole.Append(std::move(content));
      done = position;
    }
    whole.Append(absl::string_view(text_).substr(done));
    return whole;
  }

 private:
  std::string text_;
  std::vector<std::pair<size_t, absl::Cord>> splices_;  // With where each goes in the text.
  size_t spliced_bytes_ = 0;
};

// Copies a serialised message with the content of each `bytes` field replaced. All else passes
// through untouched, so protobuf still decides on order, repeats, oneofs and unknown fields.
class Rewriter {
 public:
  struct Limits {
    size_t fields = SIZE_MAX;
    size_t plain_bytes = SIZE_MAX;
  };

  Rewriter(const absl::Cord& wire, absl::FunctionRef<absl::Cord(absl::Cord)> replace, Limits limits)
      : size_(wire.size()), reader_(wire), replace_(replace), limits_(limits) {}

  // False if the message is malformed, or past the limits.
  bool Rewrite(const Descriptor& type) { return Fields(type, size_, 0) && HasRoom(0); }
  bool past_limits() const { return past_limits_; }
  Output& output() { return out_; }

 private:
  bool Fields(const Descriptor& type, size_t end, int depth) {
    int open_groups = 0;
    while (reader_.position() < end) {
      ++fields_;
      const std::optional<uint64_t> tag = reader_.Varint(5, end, &out_.text());
      if (!tag || !HasRoom(0)) return false;
      bool ok = true;
      switch (*tag & 7) {
        case kVarint:
          ok = reader_.Varint(10, end, &out_.text()).has_value();
          break;
        case kFixed64:
          ok = Fixed(8, end);
          break;
        case kFixed32:
          ok = Fixed(4, end);
          break;
        case kStartGroup:
          ++open_groups;
          break;
        case kEndGroup:
          ok = --open_groups >= 0;
          break;
        case kLengthDelimited: {
          const auto number = static_cast<int>(static_cast<uint32_t>(*tag) >> 3);
          ok = Delimited(open_groups == 0 ? type.FindFieldByNumber(number) : nullptr, end, depth);
          break;
        }
        default:
          ok = false;
      }
      if (!ok) return false;
    }
    return true;
  }

  bool Fixed(size_t bytes, size_t end) {
    if (bytes > end - reader_.position()) return false;
    reader_.AppendTo(out_.text(), bytes);
    return true;
  }

  // `field` is null if it is unknown.
  bool Delimited(const FieldDescriptor* field, size_t end, int depth) {
    const std::optional<size_t> length = reader_.Length(end);
    if (!length) return false;
    const auto is = [field](FieldDescriptor::Type type) {
      return field != nullptr && field->type() == type;
    };
    if (is(FieldDescriptor::TYPE_MESSAGE)) {
      const Output::Mark start = out_.mark();
      if (depth == kMaxDepth) return false;
      if (!Fields(*field->message_type(), reader_.position() + *length, depth + 1)) return false;
      out_.InsertLength(start);
    } else if (is(FieldDescriptor::TYPE_BYTES)) {
      absl::Cord content = replace_(reader_.Take(*length));
      out_.text() += LengthText(content.size());
      out_.Append(std::move(content));
    } else {
      if (is(FieldDescriptor::TYPE_FLOAT)) float_bytes_ += *length;
      if (!HasRoom(*length)) return false;
      out_.text() += LengthText(*length);
      reader_.AppendTo(out_.text(), *length);
    }
    return true;
  }

  bool HasRoom(size_t more_bytes) {
    past_limits_ = fields_ >= limits_.fields ||
                   out_.text().size() + more_bytes - float_bytes_ > limits_.plain_bytes;
    return !past_limits_;
  }

  const size_t size_;
  Reader reader_;
  Output out_;
  const absl::FunctionRef<absl::Cord(absl::Cord)> replace_;
  const Limits limits_;
  size_t fields_ = 0;
  size_t float_bytes_ = 0;  // Packed floats take no more room once they are parsed.
  bool past_limits_ = false;
};

}  // namespace

std::string Attachments::Add(absl::Cord content) {
  if (verbatim_ || content.empty()) return std::string(content);
  const auto index = static_cast<uint32_t>(contents_.size());
  contents_.push_back(std::move(content));
  return {reinterpret_cast<const char*>(&index), sizeof(index)};
}

absl::Cord Attachments::Get(const std::string& handle) const {
  if (verbatim_ || handle.empty()) return absl::Cord(handle);
  uint32_t index = 0;
  handle.copy(reinterpret_cast<char*>(&index), sizeof(index));
  return contents_.at(index);
}

absl::StatusOr<Attachments> Decode(const absl::Cord& wire, google::protobuf::Message& message) {
  Attachments attachments;
  attachments.verbatim_ = wire.size() < kCopyBelowBytes;
  const Descriptor& type = *message.GetDescriptor();
  if (attachments.verbatim_) {
    if (message.ParseFromString(std::string(wire))) return attachments;
    return NotValid(type);
  }
  const auto detach = [&](absl::Cord bytes) {
    return absl::Cord(attachments.Add(std::move(bytes)));
  };
  Rewriter rewriter(wire, detach, {kMaxFields, kMaxPlainBytes});
  if (rewriter.Rewrite(type) && message.ParseFromString(rewriter.output().text())) {
    return attachments;
  }
  if (rewriter.past_limits()) {
    return absl::InvalidArgumentError(
        absl::StrCat(std::string(type.name()), ": apart from tensor data, a message is limited to ",
                     kMaxPlainBytes, " bytes and ", kMaxFields, " fields; send fewer rows a call"));
  }
  return NotValid(type);
}

absl::Cord Encode(const google::protobuf::Message& message, const Attachments& attachments) {
  absl::Cord plain(message.SerializeAsString());
  if (attachments.empty()) return plain;
  const auto attach = [&](const absl::Cord& handle) {
    return attachments.Get(std::string(handle));
  };
  Rewriter rewriter(plain, attach, {});
  rewriter.Rewrite(*message.GetDescriptor());
  return rewriter.output().Join();
}

bool IsBundle(const absl::Cord& wire) { return !wire.empty() && wire[0] == kBundleTag; }

absl::StatusOr<std::vector<absl::Cord>> SplitBundle(const absl::Cord& wire) {
  std::vector<absl::Cord> members;
  for (Reader reader(wire); reader.position() < wire.size();) {
    if (reader.Varint(1, wire.size()) != kBundleTag) return NotAPlainBundle();
    const std::optional<size_t> length = reader.Length(wire.size());
    if (!length) return absl::InvalidArgumentError("bundle: the message is cut short");
    if (members.size() == kMaxBundled) {
      return absl::InvalidArgumentError(
          absl::StrCat("bundle: a message is limited to ", kMaxBundled, " requests"));
    }
    members.push_back(reader.Take(*length));
  }
  return members;
}

absl::Status NotAPlainBundle() {
  return absl::InvalidArgumentError(
      "bundle: a message that has one can have no other field, and cannot be in another");
}

std::string BundlePrefix(const absl::Cord& member) {
  return kBundleTag + LengthText(member.size());
}

ReplyHeading ReadHeading(const absl::Cord& reply) {
  Reader reader(reply);
  const auto next = [&] { return reader.Varint(10, reply.size()).value_or(0); };
  ReplyHeading heading;
  if (next() == (1 << 3 | kVarint)) heading.tag = next();
  if (next() == (2 << 3 | kVarint)) heading.done = next() != 0;
  return heading;
}

void CopyBytes(const absl::Cord& bytes, void* out) {
  auto* next = static_cast<char*>(out);
  for (const absl::string_view chunk : bytes.Chunks()) {
    std::memcpy(next, chunk.data(), chunk.size());
    next += chunk.size();
  }
}

}  // namespace warpline
