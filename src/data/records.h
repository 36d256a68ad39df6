#pragma once

// One reader for JSON Lines, JSON arrays, CSV, TSV, Parquet and Arrow. Whatever the format, a
// record is a JSON object, with lists and structs as arrays and objects. A CSV cell is always a
// string.

#include <functional>

#include "data/input.h"
#include "data/notices.h"
#include "system/json.h"

namespace kiln {

/// The most bytes that one record may have.
inline constexpr std::size_t kLongestRecord = 256 << 20;

/// A record as a reader cuts it from its file. JSON stays unparsed, so that other threads can share
/// that work.
struct RawRecord {
  int64_t row = 0;   ///< From 1. It is 0 in JSON Lines, where the line says it all.
  int64_t line = 0;  ///< Where the record starts, from 1. It is 0 in files that have no lines.
  std::string json{};
  ParsedJson fields{};  ///< Null if the record is in `json`.
  std::string fault{};  ///< The message, if the reader has found the record to be bad.
  std::size_t bytes = 0;
  std::string faulty_column{};  ///< If the fault lies in one column of a table.

  /// "a.csv, row 3", for messages.
  [[nodiscard]] std::string place(const std::string& source) const;
};

/// Consecutive records of one file, a few hundred kilobytes in all.
struct RecordBatch {
  using Body = std::function<void(const ParsedJson& record, const std::string& place)>;

  std::string source;
  std::vector<RawRecord> records{};
  std::size_t bytes = 0;
  std::vector<std::string> unread_columns{};  ///< A table's columns that the records lack.

  /// Calls `body` with each record. A record is bad if it cannot be parsed, or if `body` throws an
  /// InputError for it. That error goes to `on_bad` if there is one, and is thrown otherwise.
  void for_each(const Body& body, const std::function<void(const InputError&)>& on_bad = {}) const;
};

/// Streams the records of one file. A fault that leaves the rest of the file unreadable is thrown.
class RecordReader {
 public:
  explicit RecordReader(std::shared_ptr<Input> input) : input_(std::move(input)) {}
  RecordReader(const RecordReader&) = delete;
  RecordReader& operator=(const RecordReader&) = delete;
  virtual ~RecordReader() = default;

  /// Nothing at the end.
  [[nodiscard]] std::optional<RecordBatch> next();

 protected:
  /// Nothing at the end.
  virtual std::optional<RawRecord> read() = 0;

  /// Returns the indices of the `columns` that are among `fields`, and notes the rest as unread.
  /// Rejects a field that names two columns.
  [[nodiscard]] std::vector<int> choose_columns(const std::vector<std::string>& columns,
                                                const std::vector<std::string>& fields);

  [[nodiscard]] Input& input() const { return *input_; }
  /// Consumes a line, which ends in LF, CRLF or CR, and returns it without that. It stays valid
  /// until the input is next used.
  [[nodiscard]] std::optional<std::string_view> next_line();
  /// The number of the line that `next_line` returned last.
  [[nodiscard]] int64_t line_number() const { return lines_; }

 private:
  std::shared_ptr<Input> input_;
  std::vector<std::string> unread_columns_;
  int64_t lines_ = 0;
  std::exception_ptr error_;
};

/// A file, opened as what it turned out to hold.
struct DataFile {
  std::shared_ptr<Input> input;           ///< The plain text, if there are no records.
  std::unique_ptr<RecordReader> records;  ///< Null for plain text.
};

/// Opens a file as records if its name, its opening or the options say so, and rejects one that
/// may be either records or text. A table must have one of `needed`, which also marks the header
/// of a CSV. Of its columns, only those and `other_fields` are read.
[[nodiscard]] DataFile open_data_file(const Path& path, const TextOptions& options,
                                      const std::vector<std::string>& needed, Notices& notices,
                                      const std::vector<std::string>& other_fields = {});

/// As `open_data_file`, but a table gives all its columns apart from the `ignored` ones. A pipe can
/// be read only once, so it gives only `needed` and `other_fields`; see `require_all_columns`.
[[nodiscard]] DataFile open_with_all_columns(const Path& path, const TextOptions& options,
                                             const std::vector<std::string>& needed,
                                             Notices& notices,
                                             const std::vector<std::string>& other_fields,
                                             const std::vector<std::string>& ignored);
/// Rejects a batch that lacks a column which is not ignored.
void require_all_columns(const RecordBatch& batch, const std::vector<std::string>& ignored);

/// A column's or a field's name in lower case, without surrounding spaces, and with _ for a space
/// or a hyphen.
[[nodiscard]] std::string normal_name(std::string_view name);
[[nodiscard]] bool is_same_name(std::string_view name, std::string_view wanted);
/// The field of exactly this name, or else the first of the same name by that test. Null if none.
[[nodiscard]] const ParsedJson* find_field(const ParsedJson& record, const std::string& name);
/// "a", "b", "c", and no more than a message has room for.
[[nodiscard]] std::string quoted_names(const std::vector<std::string>& names);

}  // namespace kiln
