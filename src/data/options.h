#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kiln {

/// The version of the rules by which paths become files, files become tokens, and tokens are held
/// out for validation. A run stores it, so that it resumes on the rows that it began with.
enum class DataRules : uint8_t {
  /// `**` is `*`, links to folders are not followed, only JSON Lines has records, only the last
  /// text field counts, only gzip and zstd are unpacked, and validation takes the end of the data.
  kVersion1 = 1,
  /// Examples are held out from 20 on, whether or not training has copies of them.
  kVersion2 = 2,
  kVersion3 = 3,
  kLatest = kVersion3,
};

enum class TextFormat : uint8_t { kAuto, kPlain, kJson, kCsv, kTsv };

/// The type of the ids in a .bin with no header. kAuto is uint16, unless they seem to be wider.
enum class BareIdType : uint8_t { kAuto, kUint16, kUint32 };

/// How data files are read.
struct TextOptions {
  TextFormat format = TextFormat::kAuto;
  std::vector<std::string>
      fields{};      ///< The fields of a record that hold text. Empty means "text".
  bool raw = false;  ///< Take plain text's bytes as they are, unchecked.
  bool special_tokens =
      false;  ///< Read `<|endoftext|>` as that token, even where it is only mentioned.
  bool no_special_tokens = false;  ///< Read `<|endoftext|>` as plain characters.
  bool skip_bad_records = false;
  bool literal_quotes = false;  ///< In CSV and TSV, a quotation mark is a character like any other.
  BareIdType bare_id_type = BareIdType::kAuto;
  int64_t memory_mib = 256;  ///< Text whose tokens need more memory than this is cached on disk.
  DataRules rules = DataRules::kLatest;

  [[nodiscard]] std::vector<std::string> text_fields() const {
    if (fields.empty()) return {"text"};
    return has_old_rules() ? std::vector{fields.back()} : fields;
  }
  [[nodiscard]] bool has_old_rules() const { return rules == DataRules::kVersion1; }
};

}  // namespace kiln
