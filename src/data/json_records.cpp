#include <algorithm>

#include "core/format_bytes.h"
#include "data/record_formats.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr std::size_t kOpeningBytes = 256 << 10;

std::string_view without_leading_blanks(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(kBlanks)));
}

/// Whether the first line has nothing but an opening brace.
bool opens_as_spread_object(std::string_view text) {
  return text.starts_with("{\n") || text.starts_with("{\r");
}

class JsonLines final : public RecordReader {
 public:
  using RecordReader::RecordReader;

 protected:
  std::optional<RawRecord> read() override {
    while (std::optional<std::string_view> line = next_line()) {
      // Files that were joined end to end have a byte-order mark at each seam.
      if (line->starts_with(kUtf8Mark)) line->remove_prefix(kUtf8Mark.size());
      if (without_leading_blanks(*line).empty()) continue;
      return RawRecord{.line = line_number(), .json = std::string(*line), .bytes = line->size()};
    }
    return std::nullopt;
  }
};

/// The elements of one array, or else objects that follow each other. It finds where each ends by
/// counting brackets, and leaves the parsing to the JSON library.
class JsonValues final : public RecordReader {
 public:
  explicit JsonValues(std::shared_ptr<Input> source)
      : RecordReader(std::move(source)), is_array_(take('[')) {}

 protected:
  std::optional<RawRecord> read() override {
    if (is_array_ && !is_closed_) {
      const bool is_separated = rows_ == 0 || take(',');
      is_closed_ = take(']');
      if (!is_closed_ && upcoming().empty()) reject_cut_short();
      if (!is_closed_ && !is_separated) reject_upcoming("a comma or ] after a record");
    }
    if (upcoming().empty()) return std::nullopt;
    if (is_closed_) reject_upcoming("nothing after the array, which must hold all the records");
    RawRecord record{++rows_, line_};
    record.bytes = value_length(record);
    if (record.bytes == 0) reject_upcoming("a record");
    record.json = input().peek().substr(0, record.bytes);
    consume(record.bytes);
    return record;
  }

 private:
  void consume(std::size_t count) {
    const std::string_view bytes = input().peek().substr(0, count);
    line_ += std::count(bytes.begin(), bytes.end(), '\n');
    input().skip(count);
  }

  /// Consumes white space, and shows what follows it.
  std::string_view upcoming() {
    while (true) {
      const std::string_view bytes = input().peek();
      const std::size_t blanks = bytes.size() - without_leading_blanks(bytes).size();
      if (blanks == 0) return bytes;
      consume(blanks);
    }
  }

  bool take(char mark) {
    const bool is_there = upcoming().starts_with(mark);
    if (is_there) consume(1);
    return is_there;
  }

  std::size_t value_length(const RawRecord& record) {
    JsonScanner scanner;
    int64_t depth = 0;
    std::string_view bytes;
    for (std::size_t at = 0; at <= kLongestRecord; ++at) {
      if (at == bytes.size()) bytes = input().peek(at + 1);
      if (at == bytes.size()) reject_cut_short();
      const char c = bytes[at];
      if (!scanner.is_syntax(c)) {
        if (c != '\n') continue;
        // After a stray quotation mark, there is no telling where the later records start.
        reject(
            "{}: a string does not end on its line; a quotation mark or a line break in it "
            "needs a backslash",
            record.place(input().name()));
      }
      const bool closes = c == '}' || c == ']';
      if (depth == 0 && (closes || c == ',')) return at;
      if (c == '{' || c == '[') ++depth;
      if (closes && --depth == 0) return at + 1;
    }
    reject("{}: one record goes on for over {}, which is the limit", record.place(input().name()),
           format_bytes(kLongestRecord));
  }

  [[noreturn]] void reject_cut_short() const {
    reject("{} is cut short: its JSON is still open at row {}", input().name(), rows_);
  }

  [[noreturn]] void reject_upcoming(std::string_view expected) {
    const std::string found = escaped(upcoming().substr(0, 40));
    reject("{}, line {}: expected {}, found \"{}\"", input().name(), line_, expected, found);
  }

  int64_t line_ = 1;
  int64_t rows_ = 0;
  bool is_array_;
  bool is_closed_ = false;
};

/// The first line that is not blank, however long it is.
std::string_view first_line(Input& input) {
  for (std::size_t wanted = kOpeningBytes;; wanted *= 2) {
    const std::string_view bytes = input.peek(wanted);
    const std::string_view text = without_leading_blanks(bytes);
    const std::size_t end = text.find('\n');
    if (end != std::string_view::npos || bytes.size() < wanted || wanted >= kLongestRecord)
      return text.substr(0, end);
  }
}

/// Whether the object that the text starts with has one of the fields. It may be cut off or bad, so
/// its keys are found without parsing the rest of it.
bool has_key(std::string_view object, const std::vector<std::string>& fields) {
  JsonScanner scanner;
  int64_t depth = 0;
  for (std::size_t at = 0, key = 0; at < object.size() && (depth > 0 || at == 0); ++at) {
    const char c = object[at];
    if (!scanner.is_syntax(c)) continue;
    depth += static_cast<int>(c == '{' || c == '[') - static_cast<int>(c == '}' || c == ']');
    if (depth == 1 && (c == '{' || c == ',')) key = at + 1;
    if (depth != 1 || c != ':') continue;
    const std::string_view quoted = without_leading_blanks(object.substr(key, at - key));
    key = at;
    if (!quoted.starts_with('"')) continue;
    const ParsedJson name = ParsedJson::parse(quoted, nullptr, false);
    const auto is_it = [&](const std::string& field) {
      return is_same_name(name.get_ref<const std::string&>(), field);
    };
    if (name.is_string() && std::any_of(fields.begin(), fields.end(), is_it)) return true;
  }
  return false;
}

}  // namespace

std::string with_null_for_non_numbers(std::string_view text) {
  std::string replaced;
  JsonScanner scanner;
  while (!text.empty()) {
    std::size_t length = 0;
    if (scanner.is_syntax(text[0])) {
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (text.starts_with(word)) length = word.size();
      }
    }
    replaced += length > 0 ? "null" : text.substr(0, 1);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return replaced;
}

ParsedJson parse_json_record(std::string_view text, const std::string& place) {
  text = without_leading_blanks(text);
  if (!text.starts_with('{') || text[text.find_last_not_of(kBlanks)] != '}') {
    reject(
        "{}: expected one whole JSON object on each line or in each place of an array, found "
        "\"{}\"",
        place, escaped(text.substr(0, 40)));
  }
  try {
    return parse_json_object(text, place);
  } catch (const InputError&) {
    const std::string replaced = with_null_for_non_numbers(text);
    if (replaced == text) throw;
    return parse_json_object(replaced, place);
  }
}

std::unique_ptr<RecordReader> read_json_records(std::shared_ptr<Input> input) {
  const std::string_view opening = without_leading_blanks(input->peek(kOpeningBytes));
  if (opening.starts_with('[') || opens_as_spread_object(opening))
    return std::make_unique<JsonValues>(std::move(input));
  return std::make_unique<JsonLines>(std::move(input));
}

JsonEvidence json_evidence(Input& input, const std::vector<std::string>& fields, DataRules rules) {
  const std::string_view opening = without_leading_blanks(input.peek(kOpeningBytes));
  if (!rules.all_formats) {
    const bool has_field = opening.starts_with('{') &&
                           ParsedJson::parse(first_line(input), nullptr, false).contains(fields[0]);
    return has_field ? JsonEvidence::kRecordsWithField : JsonEvidence::kNone;
  }
  const bool is_array = opening.starts_with('[');
  std::string_view object = is_array ? without_leading_blanks(opening.substr(1)) : opening;
  if (!object.starts_with('{') || !without_leading_blanks(object.substr(1)).starts_with('"'))
    return JsonEvidence::kNone;
  if (!is_array && !opens_as_spread_object(object)) object = first_line(input);
  return has_key(object, fields) ? JsonEvidence::kRecordsWithField : JsonEvidence::kRecords;
}

}  // namespace kiln
