#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/rules.h"

namespace kiln {

enum class TextFormat : uint8_t { kAuto, kPlain, kJson, kCsv, kTsv };

/// The type of the ids in a .bin with no header. kAuto is uint16, unless they seem to be wider.
enum class BareIdType : uint8_t { kAuto, kUint16, kUint32 };

/// How data files are read.
struct TextOptions {
  TextFormat format = TextFormat::kAuto;
  /// The fields of a record that hold text. Empty means "text".
  std::vector<std::string> fields{};
  bool raw = false;  ///< Take plain text's bytes as they are, unchecked.
  /// Read `<|endoftext|>` as that token, even where it is only mentioned.
  bool special_tokens = false;
  bool no_special_tokens = false;  ///< Read `<|endoftext|>` as plain characters.
  bool skip_bad_records = false;
  bool literal_quotes = false;  ///< In CSV and TSV, a quotation mark is a character like any other.
  BareIdType bare_id_type = BareIdType::kAuto;
  int64_t memory_mib = 256;  ///< Text whose tokens need more memory than this is cached on disk.
  DataRules rules{};

  [[nodiscard]] std::vector<std::string> text_fields() const {
    if (fields.empty()) return {"text"};
    return rules.joins_text_fields ? fields : std::vector{fields.back()};
  }
};

}  // namespace kiln
