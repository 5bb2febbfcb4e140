// The payload codec against protobuf's own parser. An input's first byte says how the rest is cut
// into chunks, and the rest is parsed as both a RunRequest and a RunResponse.
#include "proto/codec.h"

#include <google/protobuf/descriptor.h>

#include <memory>
#include <random>

#include "tests/fuzz/fuzz.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::fuzz {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Each chunk has its own allocation, so that a sanitizer sees a read past one.
absl::Cord Chunked(absl::string_view wire, uint8_t pattern) {
  std::minstd_rand random(pattern);
  absl::Cord cord;
  while (!wire.empty()) {
    const size_t size = pattern == 0 ? wire.size() : 1 + random() % pattern % wire.size();
    auto chunk = std::make_shared<std::vector<char>>(wire.end() - size, wire.end());
    // Append would merge small chunks.
    cord.Prepend(absl::MakeCordFromExternal({chunk->data(), size}, [chunk] {}));
    wire.remove_suffix(size);
  }
  return cord;
}

// Replaces each handle with its content.
void Inline(Message& message, const Attachments& attachments) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->type() == FieldDescriptor::TYPE_BYTES) {
      const absl::Cord content = attachments.Get(reflection.GetString(message, field));
      std::string bytes(content.size(), '\0');
      CopyBytes(content, bytes.data());
      reflection.SetString(&message, field, bytes);
    } else if (field->message_type() != nullptr && !field->is_repeated()) {
      Inline(*reflection.MutableMessage(&message, field), attachments);
    } else if (field->message_type() != nullptr) {
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        Inline(*reflection.MutableRepeatedMessage(&message, field, i), attachments);
      }
    }
  }
}

template <typename Type>
bool CheckAs(const std::string& wire, const absl::Cord& chunked) {
  Type expected;
  Type decoded;
  const bool valid = expected.ParseFromString(wire);
  const absl::StatusOr<Attachments> attachments = Decode(chunked, decoded);
  Require(attachments.ok() == valid, "the codec accepts exactly what protobuf does");
  if (!valid) return false;
  const std::string canonical = expected.SerializeAsString();
  Require(Encode(decoded, *attachments) == canonical, "Encode writes what protobuf would");
  Inline(decoded, *attachments);
  Require(decoded.SerializeAsString() == canonical, "Decode reads what protobuf does");
  return true;
}

// Writes valid messages as no serialiser would: fields in any order and repeated, several members
// of a oneof, unknown fields, wrong wire types, groups, and varints longer than they need be.
class Generator {
 public:
  std::string Fields(const Descriptor& type, int depth) {
    std::string wire;
    for (int left = random_() % 6; left > 0 && type.field_count() > 0; --left) {
      wire += Field(*type.field(random_() % type.field_count()), depth);
    }
    return wire;
  }

 private:
  std::string Field(const FieldDescriptor& field, int depth) {
    const int number = field.number();
    switch (random_() % 10) {
      case 0:
        return Tag(number, 1) + "8 bytes!";
      case 1:
        return Delimited(100 + number, "\xff unknown");
      case 2:
        return Tag(number, 3) + (depth < 4 ? Field(field, depth + 1) : "") + Tag(number, 4);
      default:
        break;
    }
    if (field.message_type() != nullptr) {
      return Delimited(number, Fields(*field.message_type(), depth + 1));
    }
    if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      return Delimited(number, std::string(random_() % 3 * (random_() % 70), 'a' + random_() % 26));
    }
    if (field.is_repeated() && random_() % 2 == 0) return Delimited(number, "packed!!");
    if (field.type() == FieldDescriptor::TYPE_FLOAT) return Tag(number, 5) + "four";
    return Tag(number, 0) + Varint(random_() >> (random_() % 64), 10);
  }

  std::string Varint(uint64_t value, size_t max_bytes) {
    const size_t min_bytes = random_() % 8 == 0 ? 1 + random_() % max_bytes : 1;
    std::string bytes;
    for (; value >= 0x80 || bytes.size() + 1 < min_bytes; value >>= 7) {
      bytes += static_cast<char>(value | 0x80);
    }
    return bytes + static_cast<char>(value);
  }

  std::string Tag(int number, int wire_type) { return Varint(number << 3 | wire_type, 5); }

  std::string Delimited(int number, const std::string& content) {
    return Tag(number, 2) + Varint(content.size(), 5) + content;
  }

  std::mt19937_64 random_{1};
};

}  // namespace

std::vector<std::string> Seeds() {
  Generator generator;
  std::vector<std::string> seeds;
  for (int i = 0; i < 512; ++i) {
    const auto* type = i % 3 == 0 ? v1::RunResponse::descriptor() : v1::RunRequest::descriptor();
    seeds.push_back(static_cast<char>(i % 32) + generator.Fields(*type, 0));
  }
  return seeds;
}

bool Check(const std::string& input) {
  if (input.empty()) return false;
  // Short messages go straight to protobuf, so most are lengthened with an unknown field.
  const std::string padding = input[0] % 4 == 0 ? "" : "\xfa\x7f\x80\x02" + std::string(256, 'x');
  const std::string wire = padding + input.substr(1);
  const absl::Cord chunked = Chunked(wire, input[0]);
  const bool request = CheckAs<v1::RunRequest>(wire, chunked);
  return CheckAs<v1::RunResponse>(wire, chunked) || request;
}

}  // namespace warpline::fuzz
