#include "data/csv_rows.h"

#include <algorithm>

namespace kiln {

CsvRowParser::CsvRowParser(char separator, bool literal_quotes)
    : separator_(separator),
      literal_quotes_(literal_quotes),
      blanks_(separator == '\t' ? " " : " \t") {}

CsvRowParser::Result CsvRowParser::push(std::string_view line) {
  // A longer row keeps one cell more than this, so it is still seen to be too wide.
  constexpr std::size_t kMostColumns = 1 << 16;
  const auto skip_blanks = [&] {
    line.remove_prefix(std::min(line.find_first_not_of(blanks_), line.size()));
  };
  if (!is_within_quotes_) cells_.clear();
  while (true) {
    if (!is_within_quotes_) {
      if (cells_.size() <= kMostColumns) cells_.emplace_back();
      skip_blanks();
      is_within_quotes_ = !literal_quotes_ && line.starts_with('"');
      if (is_within_quotes_) line.remove_prefix(1);
    }
    if (is_within_quotes_) {
      if (!read_quoted(line)) return Result::kWithinQuotes;
      is_within_quotes_ = false;
      skip_blanks();
      if (!line.empty() && line[0] != separator_) return Result::kStrayQuote;
    } else {
      const std::string_view cell = line.substr(0, line.find(separator_));
      cells_.back() = cell.substr(0, cell.find_last_not_of(blanks_) + 1);
      line.remove_prefix(cell.size());
    }
    if (line.empty()) return Result::kRow;
    line.remove_prefix(1);
  }
}

bool CsvRowParser::read_quoted(std::string_view& line) {
  std::string& cell = cells_.back();
  for (std::size_t mark = line.find('"'); mark != std::string_view::npos; mark = line.find('"')) {
    cell += line.substr(0, mark);
    line.remove_prefix(mark + 1);
    if (!line.starts_with('"')) return true;
    cell += '"';  // Two marks stand for one.
    line.remove_prefix(1);
  }
  cell.append(line).push_back('\n');
  return false;
}

}  // namespace kiln
