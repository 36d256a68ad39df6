#include "data/records.h"

#include <algorithm>
#include <set>

#include "core/format_bytes.h"
#include "core/parse.h"
#include "data/field_names.h"
#include "data/record_formats.h"
#include "data/text.h"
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

constexpr std::string_view kFieldAdvice =
    "--text-field names the one with text, and to train on pairs or chats, give --prompt-field and "
    "--completion-field, or --messages-field";

[[noreturn]] void reject_unknown_table(const Input& input, const FieldNames& needed,
                                       const CsvGuess& guess) {
  reject("{}; --format text reads the whole file as prose",
         no_column_message(input.name(), needed, guess.columns));
}

/// Null for an empty file.
std::unique_ptr<RecordReader> open_csv(const std::shared_ptr<Input>& input,
                                       const TextOptions& options, const FieldNames& needed,
                                       const FieldNames& fields, Notices& notices) {
  if (input->peek().empty()) return nullptr;
  const std::optional<CsvHeader> header = find_csv_header(*input, options, needed);
  if (!header) reject_unknown_table(*input, needed, guess_csv_header(*input, options));
  if (header->has_rows_above) {
    notices.add("tables had lines above the header",
                fmt::format("{}: the header is on line {}, and the lines above it are left out",
                            input->name(), header->last_line));
  }
  return read_csv_records(input, options, *header, fields);
}

/// For a file whose name does not promise records. Null if it is plain text.
std::unique_ptr<RecordReader> open_by_content(const std::shared_ptr<Input>& input,
                                              const TextOptions& options, bool is_named_text,
                                              const FieldNames& needed, const FieldNames& fields) {
  const JsonEvidence json = json_evidence(*input, needed, options.rules);
  if (json == JsonEvidence::kRecordsWithField && !is_named_text) return read_json_records(input);
  if (!options.rules.all_formats) return nullptr;
  if (json != JsonEvidence::kNone) {
    reject(
        "{} looks like JSON records; --format jsonl reads it as such, and --format text as "
        "prose{}",
        input->name(),
        json == JsonEvidence::kRecords ? fmt::format(". Of its fields, {}", kFieldAdvice) : "");
  }
  const auto header_with = [&](const FieldNames& names) {
    std::optional<CsvHeader> header = find_csv_header(*input, options, names);
    return header && !header->has_rows_above && header->columns.size() > 1 ? header : std::nullopt;
  };
  if (const std::optional<CsvHeader> header =
          options.fields.empty() ? std::nullopt : header_with(needed))
    return read_csv_records(input, options, *header, fields);
  if (header_with(all_names({needed, usual_fields::messages, usual_fields::completion}))) {
    reject("{} looks like a table; --format csv reads it as one, and --format text as prose",
           input->name());
  }
  // Code and logs can have regular commas too, so this needs a hint that a table may be meant.
  if (!options.fields.empty() || input->origin()->path == kStdin) {
    if (const CsvGuess guess = guess_csv_header(*input, options); guess.is_regular)
      reject_unknown_table(*input, needed, guess);
  }
  return nullptr;
}

FieldNames without(FieldNames columns, const FieldNames& ignored) {
  for (const std::string& each : ignored)
    std::erase_if(columns, [&](const std::string& name) { return is_same_name(name, each); });
  return columns;
}

}  // namespace

std::string no_column_message(const std::string& source, const std::vector<std::string>& needed,
                              const std::vector<std::string>& columns) {
  return fmt::format("{} has the columns {}, and {} {}; {}", source, quoted_names(columns),
                     needed.size() == 1 ? "not" : "none of", quoted_names(needed), kFieldAdvice);
}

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
  RecordBatch batch{.source = input_->name(), .unread_columns = unread_columns_};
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
                        const std::vector<std::string>& needed, Notices& notices,
                        const std::vector<std::string>& other_fields) {
  const FieldNames fields = all_names({needed, other_fields});
  const std::shared_ptr<Input> bytes = open_input(path, options);
  const bool is_declared = options.format != TextFormat::kAuto;
  const TextFormat format =
      is_declared ? options.format : format_by_name(bytes->origin()->inner_name, options.rules);
  if (options.format != TextFormat::kPlain && options.rules.all_formats) {
    if (const TableKind kind = table_kind(*bytes); kind != TableKind::kNone)
      return {bytes, read_table_records(bytes, kind, needed, fields)};
  }
  const bool is_table = format == TextFormat::kCsv || format == TextFormat::kTsv;
  const bool wants_table = is_table && (is_declared || !options.fields.empty());
  if (options.raw && format != TextFormat::kJson && !wants_table) return {bytes, nullptr};

  const std::shared_ptr<Input> text = as_utf8(bytes);
  if (format == TextFormat::kJson) return {text, read_json_records(text)};
  if (is_table) return {text, open_csv(text, options, needed, fields, notices)};
  if (is_declared) return {text, nullptr};
  return {text, open_by_content(text, options, format == TextFormat::kPlain, needed, fields)};
}

DataFile open_with_all_columns(const Path& path, const TextOptions& options,
                               const std::vector<std::string>& needed, Notices& notices,
                               const std::vector<std::string>& other_fields,
                               const std::vector<std::string>& ignored) {
  FieldNames rest;
  if (path != kStdin && status_of(path).value_or(FileStatus()).is_regular) {
    Notices unneeded;
    const DataFile file = open_data_file(path, options, needed, unneeded, other_fields);
    if (file.records) rest = file.records->next().value_or(RecordBatch()).unread_columns;
  }
  return open_data_file(path, options, needed, notices,
                        without(all_names({other_fields, rest}), ignored));
}

void require_all_columns(const RecordBatch& batch, const std::vector<std::string>& ignored) {
  if (const FieldNames lost = without(batch.unread_columns, ignored); !lost.empty()) {
    reject(
        "{} can be read only once, so its columns {} would be lost; put it in a file, or give "
        "--ignore-field",
        batch.source, quoted_names(lost));
  }
}

std::string normal_name(std::string_view name) {
  while (name.starts_with(' ')) name.remove_prefix(1);
  while (name.ends_with(' ')) name.remove_suffix(1);
  std::string normal = lower_case(name);
  std::ranges::replace_if(normal, [](char c) { return c == ' ' || c == '-'; }, '_');
  return normal;
}

bool is_same_name(std::string_view name, std::string_view wanted) {
  return normal_name(name) == normal_name(wanted);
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

std::vector<int> RecordReader::choose_columns(const std::vector<std::string>& columns,
                                              const std::vector<std::string>& fields) {
  std::set<int> found;
  for (const std::string& field : fields) {
    const bool has_exact = std::find(columns.begin(), columns.end(), field) != columns.end();
    const auto matches = [&](const std::string& name) {
      return has_exact ? name == field : is_same_name(name, field);
    };
    const auto column = std::find_if(columns.begin(), columns.end(), matches);
    if (column == columns.end()) continue;
    if (std::any_of(column + 1, columns.end(), matches))
      reject("{} has more than one column named \"{}\"; rename all but one", input_->name(), field);
    found.insert(static_cast<int>(column - columns.begin()));
  }
  for (int column = 0; column < std::ssize(columns); ++column) {
    if (!found.contains(column) && !columns[column].empty())
      unread_columns_.push_back(repaired_utf8(columns[column]));
  }
  return {found.begin(), found.end()};
}

}  // namespace kiln
