#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

/// Turns the lines of a CSV file into rows of cells, by RFC 4180. As people type such files, spaces
/// and tabs around a cell are dropped unless they are within its quotes, and a quotation mark
/// inside a cell that has no quotes, as in 5" disk, is literal.
class CsvRowParser {
 public:
  enum class Result : uint8_t { kRow, kWithinQuotes, kStrayQuote };

  CsvRowParser(char separator, bool literal_quotes);

  /// Takes a line without its end. After any result but kWithinQuotes, the next line starts a row.
  Result push(std::string_view line);

  [[nodiscard]] std::vector<std::string>& cells() { return cells_; }

 private:
  /// Moves the text up to the closing quotation mark from `line` to the last cell. Returns false if
  /// the line ends before that mark.
  bool read_quoted(std::string_view& line);

  char separator_;
  bool literal_quotes_;
  std::string_view blanks_;  ///< Space and tab, less the one that is the separator.
  std::vector<std::string> cells_;
  bool is_within_quotes_ = false;
};

}  // namespace kiln
