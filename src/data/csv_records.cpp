#include <algorithm>

#include "core/format_bytes.h"
#include "data/csv_rows.h"
#include "data/record_formats.h"
#include "data/text.h"
#include "system/utf8.h"

namespace kiln {
namespace {

using Cells = std::vector<std::string>;

/// A separator that never occurs, since UTF-8 has no such byte.
constexpr char kNever = '\xff';

int64_t count_filled(const Cells& cells) {
  return std::count_if(cells.begin(), cells.end(), [](const auto& cell) { return !cell.empty(); });
}

std::string_view opening_of(Input& input) {
  constexpr std::size_t kLookedAt = 64 << 10;
  return input.peek(kLookedAt).substr(0, kLookedAt);
}

std::string_view separators_for(const TextOptions& options) {
  return options.format == TextFormat::kTsv ? "\t" : ",;\t|";
}

/// A row near the start of a file that is not empty.
struct OpeningRow {
  Cells cells;
  int64_t last_line;
  bool follows_empty_row;
};

std::vector<OpeningRow> opening_rows(std::string_view text, char separator, bool literal_quotes) {
  constexpr int64_t kMostLines = 30;
  CsvRowParser parser(separator, literal_quotes);
  std::vector<OpeningRow> rows;
  bool follows_empty_row = false;
  for (int64_t line = 1; line <= kMostLines && !text.empty(); ++line) {
    const std::size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const CsvRowParser::Result result = parser.push(text.substr(0, end));
    text.remove_prefix(std::min(text.size(), end + (text.substr(end).starts_with("\r\n") ? 2 : 1)));
    if (result == CsvRowParser::Result::kWithinQuotes) continue;
    const bool is_row = result == CsvRowParser::Result::kRow;
    const bool is_empty = is_row && count_filled(parser.cells()) == 0;
    if (!is_empty) rows.push_back({is_row ? parser.cells() : Cells(), line, follows_empty_row});
    follows_empty_row = is_empty;
  }
  return rows;
}

/// The header is the first row that has one of the fields. A cell of data may equal a field's name
/// too, so a later row only counts if what is above it looks like a title: narrower than the row,
/// or set off by an empty row.
std::optional<CsvHeader> header_among(const std::vector<OpeningRow>& rows, char separator,
                                      const std::vector<std::string>& fields) {
  const auto has_field = [&](const OpeningRow& row) {
    return std::find_first_of(row.cells.begin(), row.cells.end(), fields.begin(), fields.end(),
                              is_same_name) != row.cells.end();
  };
  int64_t widest_above = 0;
  for (auto row = rows.begin(); row != rows.end(); ++row) {
    const int64_t filled = count_filled(row->cells);
    const bool is_title =
        filled == 1 && row + 1 != rows.end() && has_field(row[1]) && count_filled(row[1].cells) > 1;
    if (has_field(*row) && !is_title && (row->follows_empty_row || filled > widest_above))
      return CsvHeader{separator, row->cells, row->last_line, row != rows.begin()};
    widest_above = std::max(widest_above, filled);
  }
  return std::nullopt;
}

class CsvReader final : public RecordReader {
 public:
  CsvReader(std::shared_ptr<Input> source, const TextOptions& options, const CsvHeader& header,
            const std::vector<std::string>& fields)
      : RecordReader(std::move(source)),
        name_(input().name()),
        columns_(header.columns),
        wanted_(choose_columns(columns_, fields)),
        // With one column, Excel does not quote a comma if its own separator is the semicolon.
        parser_(columns_.size() > 1 ? header.separator : kNever, options.literal_quotes),
        rows_(header.last_line) {
    while (columns_.back().empty()) columns_.pop_back();
    while (line_number() < header.last_line) std::ignore = next_line();
  }

 protected:
  std::optional<RawRecord> read() override {
    while (true) {
      RawRecord record{++rows_, line_number() + 1};
      if (!read_row(record)) return std::nullopt;
      Cells& cells = parser_.cells();
      if (!record.fault.empty()) return record;
      while (cells.size() > columns_.size() && cells.back().empty()) cells.pop_back();
      // Files that were joined end to end repeat the header.
      if (count_filled(cells) == 0 || (cells.size() > 1 && cells == columns_)) continue;
      if (cells.size() != columns_.size()) {
        record.fault = fmt::format(
            "{}: it has {} cells, and the header has {}; a cell with a separator or a line break "
            "in it needs quotation marks",
            record.place(name_), cells.size(), columns_.size());
        return record;
      }
      for (const int column : wanted_) record.fields[columns_[column]] = std::move(cells[column]);
      return record;
    }
  }

 private:
  /// Parses the lines of one row. Returns false at the end of the file.
  bool read_row(RawRecord& record) {
    constexpr std::string_view kAdvice =
        "if this file does not use quotation marks to enclose cells, give --literal-quotes";
    while (std::optional<std::string_view> line = next_line()) {
      if (record.bytes == 0 && line->starts_with(kUtf8Mark)) line->remove_prefix(kUtf8Mark.size());
      record.bytes += line->size() + 1;
      try {
        check_text(*line, name_, line_number());
      } catch (const InputError& error) {
        record.fault = error.what();
      }
      const CsvRowParser::Result result = parser_.push(*line);
      if (result == CsvRowParser::Result::kStrayQuote && record.fault.empty()) {
        record.fault =
            fmt::format("{}: a quoted cell goes on after its closing mark on line {}; {}",
                        record.place(name_), line_number(), kAdvice);
      }
      if (result != CsvRowParser::Result::kWithinQuotes) return true;
      if (record.bytes > kLongestRecord) {
        reject("{}: a quoted cell goes on for over {}, which is the limit; {}", record.place(name_),
               format_bytes(kLongestRecord), kAdvice);
      }
    }
    if (record.bytes == 0) return false;
    reject("{}: a quotation mark is never closed, or the file is cut short; {}",
           record.place(name_), kAdvice);
  }

  std::string name_;
  Cells columns_;  ///< Without the unnamed ones at the end.
  std::vector<int> wanted_;
  CsvRowParser parser_;
  int64_t rows_;  ///< Counted as a spreadsheet does, with the header and the empty rows.
};

}  // namespace

std::optional<CsvHeader> find_csv_header(Input& input, const TextOptions& options,
                                         const std::vector<std::string>& fields) {
  const std::string_view opening = opening_of(input);
  // A wrong separator leaves the header in fewer cells, or finds a field's name further down. It
  // may also take a title for a header of one column, so such a header counts as two lines later.
  const auto rank = [](const CsvHeader& header) {
    return std::pair(header.last_line + (header.columns.size() < 2 ? 2 : 0),
                     -std::ssize(header.columns));
  };
  std::optional<CsvHeader> best;
  for (const char separator : separators_for(options)) {
    std::optional<CsvHeader> header =
        header_among(opening_rows(opening, separator, options.literal_quotes), separator, fields);
    if (header && (!best || rank(*header) < rank(*best))) best = std::move(header);
  }
  return best;
}

CsvGuess guess_csv_header(Input& input, const TextOptions& options) {
  constexpr std::size_t kFewestRows = 5;
  CsvGuess best;
  int64_t most_agreeing = -1;
  for (const char separator : separators_for(options)) {
    const std::vector<OpeningRow> rows =
        opening_rows(opening_of(input), separator, options.literal_quotes);
    // A title has a single cell.
    auto header =
        std::ranges::find_if(rows, [](const auto& row) { return count_filled(row.cells) > 1; });
    const bool is_wide = header != rows.end();
    if (!is_wide) header = rows.begin();
    if (header == rows.end()) continue;
    const auto is_as_wide = [&](const auto& row) {
      return row.cells.size() == header->cells.size();
    };
    const int64_t agreeing = is_wide ? std::count_if(header, rows.end(), is_as_wide) : 0;
    if (agreeing <= most_agreeing) continue;
    most_agreeing = agreeing;
    best = {header->cells, rows.size() >= kFewestRows && agreeing == std::ssize(rows)};
  }
  return best;
}

std::unique_ptr<RecordReader> read_csv_records(std::shared_ptr<Input> input,
                                               const TextOptions& options, const CsvHeader& header,
                                               const std::vector<std::string>& fields) {
  return std::make_unique<CsvReader>(std::move(input), options, header, fields);
}

}  // namespace kiln
