#include "data/records.h"

#include <algorithm>
#include <set>

#include "core/parse.h"
#include "data/record_formats.h"
#include "data/text.h"
#include "system/log.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr std::size_t kBatchBytes = 256 << 10;

/// The first CR or LF from `from` on. It searches a window at a time, so that a file with only one
/// of the two is not searched to the end of the buffer for each line.
std::size_t find_line_end(std::string_view bytes, std::size_t from) {
  constexpr std::size_t kWindow = 2048;
  for (; from < bytes.size(); from += kWindow) {
    const std::string_view window = bytes.substr(from, kWindow);
    const std::size_t lf = window.find('\n');
    const std::size_t end = std::min(lf, window.substr(0, lf).find('\r'));
    if (end != std::string_view::npos) return from + end;
  }
  return std::string_view::npos;
}

std::string first_line_of(Input& input) {
  const std::string_view opening = input.peek(100).substr(0, 100);
  return repaired_utf8(opening.substr(0, find_line_end(opening, 0)));
}

/// Null if a file that is named or declared as CSV is to be read as plain text after all.
std::unique_ptr<RecordReader> open_csv(const std::shared_ptr<Input>& input,
                                       const TextOptions& options,
                                       const std::vector<std::string>& fields, Notices& notices) {
  if (input->peek().empty()) return nullptr;
  if (const std::optional<CsvHeader> header = find_csv_header(*input, options, fields)) {
    if (header->has_rows_above) {
      notices.add("tables had lines above the header",
                  fmt::format("{}: the header is on line {}, and the lines above it are left out",
                              input->name(), header->last_line));
    }
    return read_csv_records(input, options, *header, fields);
  }
  const std::string problem =
      fmt::format("{} has no column {} (its first line is \"{}\")", input->name(),
                  quoted_names(fields), first_line_of(*input));
  if (!options.fields.empty() || options.format != TextFormat::kAuto)
    reject("{}; name a column with --text-field, or give --format text", problem);
  notices.add("tables with no known column were read as plain text",
              problem + ", so it is read as plain text; --text-field names a column");
  return nullptr;
}

/// For a file whose name does not promise records. Null if it is to be read as plain text.
std::unique_ptr<RecordReader> open_by_content(const std::shared_ptr<Input>& input,
                                              const TextOptions& options, bool is_named_text,
                                              const std::vector<std::string>& fields,
                                              Notices& notices) {
  const JsonEvidence json = json_evidence(*input, fields, options.rules);
  if (json == JsonEvidence::kRecordsWithField && !is_named_text) return read_json_records(input);
  if (options.has_old_rules()) return nullptr;
  if (json != JsonEvidence::kNone) {
    notices.add(
        "files that look like JSON records were read as plain text",
        fmt::format("{} looks like JSON records, and is read as plain text; for records, give "
                    "--format jsonl{}",
                    input->name(),
                    json == JsonEvidence::kRecords
                        ? " and --text-field, or --messages-field for chats"
                        : ""));
    return nullptr;
  }
  const std::optional<CsvHeader> header = find_csv_header(*input, options, fields);
  if (!header || header->has_rows_above || header->columns.size() < 2) return nullptr;
  if (!options.fields.empty()) return read_csv_records(input, options, *header, fields);
  notices.add("files that look like tables were read as plain text",
              fmt::format("{} looks like a table, and is read as plain text; for records, give "
                          "--format csv",
                          input->name()));
  return nullptr;
}

}  // namespace

std::string RawRecord::place(const std::string& source) const {
  if (row == 0) return fmt::format("{}, line {}", source, line);
  if (line == 0 || line == row) return fmt::format("{}, row {}", source, row);
  return fmt::format("{}, row {} (line {})", source, row, line);
}

void RecordBatch::for_each(const Body& body,
                           const std::function<void(const InputError&)>& on_bad) const {
  for (const RawRecord& record : records) {
    try {
      if (!record.fault.empty()) throw InputError(record.fault);
      const std::string place = record.place(source);
      if (record.fields.is_null()) {
        check_text(record.json, source, record.line);
        body(parse_json_record(record.json, place), place);
      } else {
        body(record.fields, place);
      }
    } catch (const InputError& error) {
      if (!on_bad) throw;
      on_bad(error);
    }
  }
}

std::optional<RecordBatch> RecordReader::next() {
  if (error_) std::rethrow_exception(error_);
  RecordBatch batch{input_->name()};
  try {
    while (batch.bytes < kBatchBytes) {
      std::optional<RawRecord> record = read();
      if (!record) break;
      batch.bytes += sizeof(RawRecord) + record->bytes;
      batch.records.push_back(std::move(*record));
    }
  } catch (const InputError&) {
    // The records before the fault go first, since one of them may show its real cause.
    if (batch.records.empty()) throw;
    error_ = std::current_exception();
  }
  if (batch.records.empty()) return std::nullopt;
  return batch;
}

std::optional<std::string_view> RecordReader::next_line() {
  for (std::size_t searched = 0;;) {
    // Two more bytes are asked for, so that a CR is seen together with the LF after it.
    const std::string_view bytes = input_->peek(searched + 2);
    if (bytes.empty()) return std::nullopt;
    const bool has_ended = bytes.size() < searched + 2;
    const std::size_t end = std::min(find_line_end(bytes, searched), bytes.size());
    if (end + 1 < bytes.size() || has_ended) {
      input_->skip(std::min(bytes.size(), end + (bytes.substr(end).starts_with("\r\n") ? 2 : 1)));
      ++lines_;
      return bytes.substr(0, end);
    }
    if (end > kLongestRecord) {
      reject("{}, line {}: one line goes on for over {}, which is the limit", input_->name(),
             lines_ + 1, format_bytes(kLongestRecord));
    }
    searched = end;
  }
}

DataFile open_data_file(const Path& path, const TextOptions& options,
                        const std::vector<std::string>& fields, Notices& notices) {
  const std::shared_ptr<Input> bytes = open_input(path, options);
  const bool is_declared = options.format != TextFormat::kAuto;
  const TextFormat format =
      is_declared ? options.format : format_by_name(bytes->origin()->inner_name, options.rules);
  if (options.format != TextFormat::kPlain && !options.has_old_rules()) {
    if (const TableKind kind = table_kind(*bytes); kind != TableKind::kNone)
      return {bytes, read_table_records(bytes, kind, fields)};
  }
  const bool is_table = format == TextFormat::kCsv || format == TextFormat::kTsv;
  const bool wants_table = is_table && (is_declared || !options.fields.empty());
  if (options.raw && format != TextFormat::kJson && !wants_table) return {bytes, nullptr};

  const std::shared_ptr<Input> text = as_utf8(bytes);
  if (format == TextFormat::kJson) return {text, read_json_records(text)};
  if (is_table) return {text, open_csv(text, options, fields, notices)};
  if (is_declared) return {text, nullptr};
  return {text, open_by_content(text, options, format == TextFormat::kPlain, fields, notices)};
}

bool is_same_name(std::string_view name, std::string_view wanted) {
  while (name.starts_with(' ')) name.remove_prefix(1);
  while (name.ends_with(' ')) name.remove_suffix(1);
  return name.size() == wanted.size() && lower_case(name) == lower_case(wanted);
}

const ParsedJson* find_field(const ParsedJson& record, const std::string& name) {
  if (const auto exact = record.find(name); exact != record.end()) return &*exact;
  for (auto field = record.begin(); field != record.end(); ++field) {
    if (is_same_name(field.key(), name)) return &*field;
  }
  return nullptr;
}

std::string quoted_names(const std::vector<std::string>& names) {
  constexpr std::size_t kMostBytes = 300;
  std::string list;
  for (const std::string& name : names) {
    if (list.size() > kMostBytes) return list + ", …";
    list += fmt::format("{}\"{}\"", list.empty() ? "" : ", ",
                        repaired_utf8(name.substr(0, kMostBytes)));
  }
  return list;
}

std::vector<int> find_columns(const std::vector<std::string>& columns,
                              const std::vector<std::string>& fields, const std::string& source) {
  std::set<int> found;
  for (const std::string& field : fields) {
    const bool has_exact = std::find(columns.begin(), columns.end(), field) != columns.end();
    const auto matches = [&](const std::string& name) {
      return has_exact ? name == field : is_same_name(name, field);
    };
    const auto column = std::find_if(columns.begin(), columns.end(), matches);
    if (column == columns.end()) continue;
    if (std::any_of(column + 1, columns.end(), matches))
      reject("{} has more than one column named \"{}\"; rename all but one", source, field);
    found.insert(static_cast<int>(column - columns.begin()));
  }
  return {found.begin(), found.end()};
}

}  // namespace kiln
