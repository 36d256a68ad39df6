#pragma once

#include <cstdint>

namespace kiln {

/// The rules by which paths become files, files become tokens, and tokens are held out for
/// validation. A run stores their version, so that it resumes on the rows that it began with. New
/// work has all of them.
struct DataRules {
  static constexpr int64_t kLatest = 3;

  /// Returns the rules of a stored run. Nothing else compares versions.
  [[nodiscard]] static constexpr DataRules of_version(int64_t version) {
    return {.version = version,
            .deep_globs = version >= 2,
            .all_formats = version >= 2,
            .joins_text_fields = version >= 2,
            .model_marks = version >= 2,
            .checks_content = version >= 2,
            .by_source = version >= 2,
            .refuses_ambiguity = version >= 3,
            .holds_out_no_copies = version >= 3};
  }

  int64_t version = kLatest;
  /// `**` crosses folders, links to folders are followed, and a folder's repeats, descriptions and
  /// kiln's own output are left out.
  bool deep_globs = true;
  /// Otherwise only JSON Lines has records, those are text, and only gzip and zstd are unpacked.
  bool all_formats = true;
  bool joins_text_fields = true;  ///< Otherwise only the last --text-field counts.
  /// Documents get the model's own start and end tokens, and special tokens in them are read.
  /// Otherwise each starts with end-of-text.
  bool model_marks = true;
  /// Huge words, unused or missing fields, and ids that seem too wide are refused.
  bool checks_content = true;
  /// Each source has its weight, and gives validation several stretches. Otherwise validation takes
  /// the end of all the data.
  bool by_source = true;
  /// A mere mention of a control token, a folder with both shards and text, and a shard that cannot
  /// be compared with the model's tokenizer are refused.
  bool refuses_ambiguity = true;
  /// Examples are held out from 1000 records on, and only if training has no copy. Otherwise any
  /// are, from 20 on.
  bool holds_out_no_copies = true;
};

}  // namespace kiln
