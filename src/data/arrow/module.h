#pragma once

// What kiln needs of Apache Arrow. It is built as a module that is loaded for the first Parquet or
// Arrow file, so that kiln starts quickly and also runs where Arrow's libraries are missing.

#include <optional>
#include <string>
#include <vector>

#include "data/arrow/table_kind.h"

namespace kiln {

/// Appends a string as JSON. Unlike the JSON library, it passes on bytes that are not UTF-8, so
/// that they make one bad record and not a bad file.
inline void append_json_string(std::string_view text, std::string& out) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  out += '"';
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (code < ' ' || c == '"' || c == '\\') {
      out += {'\\', 'u', '0', '0', kDigits[code / 16], kDigits[code % 16]};
    } else {
      out += c;
    }
  }
  out += '"';
}

/// One value of a row. Its text is not checked for being UTF-8.
struct TableCell {
  std::string column;
  std::string text;  ///< A string as it is, or any other value as JSON.
  bool is_json;
};

/// An open Parquet or Arrow file. All faults are thrown as some std::exception.
class Table {
 public:
  virtual ~Table() = default;

  [[nodiscard]] virtual std::vector<std::string> columns() const = 0;
  /// Starts reading these columns, which are in ascending order.
  virtual void select(const std::vector<int>& columns) = 0;
  /// Nothing at the end.
  [[nodiscard]] virtual std::optional<std::vector<TableCell>> next_row() = 0;
  /// Roughly how much of the file has been read.
  [[nodiscard]] virtual int64_t bytes_read() const = 0;
};

}  // namespace kiln

/// The caller owns the table.
extern "C" kiln::Table* kiln_arrow_module(const char* path, kiln::TableKind kind);
/// Writes what an ArrowArrayStream gives to an Arrow file, and releases the stream.
extern "C" void kiln_arrow_save_stream(void* stream, const char* path);
