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
/// JSON with null for the NaN and Infinity that Python writes.
[[nodiscard]] std::string with_null_for_non_numbers(std::string_view text);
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
/// The row that seems to be the header of a table with unknown columns, for messages.
struct CsvGuess {
  std::vector<std::string> columns;
  bool is_regular = false;  ///< Several rows follow it, all with the same two or more cells.
};
[[nodiscard]] CsvGuess guess_csv_header(Input& input, const TextOptions& options);
[[nodiscard]] std::unique_ptr<RecordReader> read_csv_records(
    std::shared_ptr<Input> input, const TextOptions& options, const CsvHeader& header,
    const std::vector<std::string>& fields);

/// Parquet or Arrow, through the module that links with Apache Arrow. It must have one of `needed`.
[[nodiscard]] std::unique_ptr<RecordReader> read_table_records(
    std::shared_ptr<Input> input, TableKind kind, const std::vector<std::string>& needed,
    const std::vector<std::string>& fields);

/// The message for a table that has none of the `needed` columns, with the flags that name others.
[[nodiscard]] std::string no_column_message(const std::string& source,
                                            const std::vector<std::string>& needed,
                                            const std::vector<std::string>& columns);

}  // namespace kiln
