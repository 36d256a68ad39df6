// An event file is a series of TFRecords, each of which holds a protocol buffer.

#include "formats/tensorboard.h"

#include <bit>
#include <chrono>

#include "system/utf8.h"

namespace kiln {
namespace {

// The numbers of the fields, from TensorBoard's event.proto and summary.proto.
enum EventField : uint8_t {
  kWallTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};
constexpr uint8_t kSummaryValue = 1;
constexpr uint8_t kValueTag = 1;
constexpr uint8_t kSimpleValue = 2;
constexpr uint8_t kSessionStatus = 1;
constexpr uint64_t kSessionStart = 1;

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

/// Seven bits in each byte, lowest first. The eighth says that more follow.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string proto_field(uint8_t number, WireType type, std::string_view value) {
  std::string bytes = varint(8U * number + static_cast<uint8_t>(type));
  if (type == WireType::kBytes) bytes += varint(value.size());
  return bytes.append(value);
}

std::string scalar_value(const std::string& tag, const Json& number) {
  const auto value = static_cast<float>(number.get<double>());
  return proto_field(kSummaryValue, WireType::kBytes,
                     proto_field(kValueTag, WireType::kBytes, repaired_utf8(tag)) +
                         proto_field(kSimpleValue, WireType::kFixed32, bytes_of_value(value)));
}

/// TFRecord's checksum: CRC-32C, which zlib lacks, rotated and offset.
uint32_t masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82f63b78U);
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads a folder's files in the order of their names.
TensorBoardWriter::TensorBoardWriter(const Path& folder, int64_t first_step)
    : file_(folder / fmt::format("events.out.tfevents.{:.6f}.kiln", wall_time())) {
  write_event(0, proto_field(kFileVersion, WireType::kBytes, "brain.Event:2"));
  write_event(first_step,
              proto_field(kSessionLog, WireType::kBytes,
                          proto_field(kSessionStatus, WireType::kVarint, varint(kSessionStart))));
}

void TensorBoardWriter::write(const Json& line) const {
  std::string summary;
  for (const auto& [key, value] : line.items()) {
    if (value.is_number() && key != "step") summary += scalar_value(key, value);
    if (!value.is_object()) continue;
    for (const auto& [part, number] : value.items())
      summary += scalar_value(fmt::format("{}/{}", key, part), number);
  }
  write_event(line.at("step"), proto_field(kSummary, WireType::kBytes, summary));
}

void TensorBoardWriter::write_event(int64_t step, const std::string& content) const {
  const std::string event =
      proto_field(kWallTime, WireType::kFixed64, bytes_of_value(wall_time())) +
      proto_field(kStep, WireType::kVarint, varint(step)) + content;
  const uint64_t size = event.size();
  std::string record;
  for (const std::string_view part : {bytes_of_value(size), std::string_view(event)})
    record.append(part).append(bytes_of_value(masked_crc(part)));
  file_.append_bytes(record);
}

}  // namespace kiln
