#pragma once

// The readers that `open_data_file` chooses from. Those of text formats take UTF-8.

#include "data/file_kind.h"
#include "data/records.h"

namespace kiln {

/// JSON Lines, one array of objects, or objects that are spread over lines as jq prints them.
[[nodiscard]] std::unique_ptr<RecordReader> read_json_records(std::shared_ptr<Input> input);

/// What the opening of an input says about it.
enum class JsonEvidence : uint8_t { kNone, kRecords, kRecordsWithField };
[[nodiscard]] JsonEvidence json_evidence(Input& input, const std::vector<std::string>& fields,
                                         DataRules rules);
/// Parses one record. NaN and Infinity, which Python writes, become null.
[[nodiscard]] ParsedJson parse_json_record(std::string_view text, const std::string& place);

struct CsvHeader {
  char separator;
  std::vector<std::string> columns;
  int64_t last_line;    ///< The records start after it.
  bool has_rows_above;  ///< Such as a title.
};

/// Looks in the opening of an input for a header that has one of `fields`.
[[nodiscard]] std::optional<CsvHeader> find_csv_header(Input& input, const TextOptions& options,
                                                       const std::vector<std::string>& fields);
[[nodiscard]] std::unique_ptr<RecordReader> read_csv_records(
    std::shared_ptr<Input> input, const TextOptions& options, const CsvHeader& header,
    const std::vector<std::string>& fields);

/// Parquet or Arrow, through the module that links with Apache Arrow.
[[nodiscard]] std::unique_ptr<RecordReader> read_table_records(
    std::shared_ptr<Input> input, TableKind kind, const std::vector<std::string>& fields);

}  // namespace kiln
