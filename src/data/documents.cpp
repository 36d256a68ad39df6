#include "data/documents.h"

#include <algorithm>

#include "data/field_names.h"

namespace kiln {
namespace {

/// Some data sets have keys that differ in every record.
constexpr std::size_t kMostUnusedFields = 256;

std::vector<std::string> keys_of(const ParsedJson& record) {
  std::vector<std::string> keys;
  for (auto field = record.begin(); field != record.end(); ++field) keys.push_back(field.key());
  return keys;
}

}  // namespace

void Chunk::extract(const TextOptions& options, const Body& body) {
  if (!records_) {
    if (!options.raw) text_.clean();
    body({text_.bytes, fmt::format("{}, line {}", text_.source, text_.first_line), text_.is_first,
          text_.is_last});
    return;
  }
  const std::vector<std::string> fields = options.text_fields();
  saw_field_.resize(fields.size());
  records_->for_each(
      [&](const ParsedJson& record, const std::string& place) {
        extract_record(record, place, options, fields, body);
      },
      [&](const InputError& error) {
        if (!options.skip_bad_records)
          reject("{} (--skip-bad-records leaves out such records)", error.what());
        if (bad_.count++ == 0) bad_.first = error.what();
      });
}

void Chunk::note_unused(const std::string& name, const std::string& place,
                        const TextOptions& options) {
  static const FieldNames of_examples =
      all_names({usual_fields::messages, usual_fields::completion, usual_fields::preferences,
                 usual_fields::loss_marks, usual_fields::masks});
  if (unused_.contains(name) || !options.rules.checks_content) return;
  if (options.fields.empty() && std::ranges::count(of_examples, normal_name(name)) > 0) {
    reject(R"({}: beside its "text" it has "{}", which may say what to learn; --text-field text )"
           "takes the text alone, and to train on pairs or chats, give --prompt-field and "
           "--completion-field, or --messages-field",
           place, name);
  }
  if (unused_.size() < kMostUnusedFields) unused_.insert(name);
}

void Chunk::extract_record(const ParsedJson& record, const std::string& place,
                           const TextOptions& options, const std::vector<std::string>& fields,
                           const Body& body) {
  std::string text;
  std::vector<const ParsedJson*> used;
  bool has_string = false;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const ParsedJson* value = find_field(record, fields[i]);
    if (value == nullptr) continue;
    saw_field_[i] = true;
    used.push_back(value);
    if (value->is_null()) continue;
    if (!value->is_string()) {
      reject("{}: expected a string in \"{}\", which --text-field can change; found {}", place,
             fields[i], excerpt(*value));
    }
    has_string = true;
    const auto& part = value->get_ref<const std::string&>();
    if (!text.empty() && !part.empty()) text += "\n\n";
    text += part;
  }
  if (used.empty()) {
    reject(
        "{}: expected a string in {}, and its fields are {}; --text-field names another, and to "
        "train on pairs or chats, give --prompt-field and --completion-field, or --messages-field",
        place, quoted_names(fields), record.empty() ? "none" : quoted_names(keys_of(record)));
  }
  for (auto field = record.begin(); field != record.end(); ++field) {
    if (!field->is_null() && std::ranges::count(used, &*field) == 0)
      note_unused(field.key(), place, options);
  }
  if (records_) {
    for (const std::string& column : records_->unread_columns) note_unused(column, place, options);
  }
  if (!has_string && null_.count++ == 0) null_.first = place;
  if (!text.empty()) body({text, place});
}

DocumentReader::DocumentReader(const std::vector<Path>& files, const TextOptions& options,
                               CutFinder find_cut, Notices& notices)
    : files_(files),
      options_(options),
      find_cut_(std::move(find_cut)),
      notices_(notices),
      saw_field_(options.text_fields().size()) {}

std::optional<Chunk> DocumentReader::next() {
  while (file_.input || opened_ < files_.size()) {
    if (!file_.input) {
      file_ = open_data_file(files_[opened_++], options_, options_.text_fields(), notices_);
      if (!file_.records) text_.emplace(file_.input, options_, find_cut_);
    }
    Chunk chunk;
    chunk.file_ = opened_ - 1;
    if (text_) {
      if (std::optional<TextPiece> piece = text_->next()) {
        chunk.text_ = std::move(*piece);
        return chunk;
      }
    } else {
      chunk.records_ = file_.records->next();
      if (chunk.records_) return chunk;
    }
    closed_bytes_ = stored_bytes_read();
    text_.reset();
    file_ = {};
  }
  return std::nullopt;
}

void DocumentReader::account_for(const Chunk& chunk) {
  (chunk.records_ ? saw_records_ : saw_text_) = true;
  if (unused_.size() < kMostUnusedFields)
    unused_.insert(chunk.unused_.begin(), chunk.unused_.end());
  for (std::size_t i = 0; i < chunk.saw_field_.size(); ++i)
    saw_field_[i] = saw_field_[i] || chunk.saw_field_[i];
  if (chunk.bad_.count > 0) {
    notices_.add("bad records were skipped", "skipped a bad record: " + chunk.bad_.first,
                 chunk.bad_.count);
  }
  if (chunk.null_.count > 0) {
    notices_.add("records with null for their text were left out",
                 chunk.null_.first + ": its text is null, so it is left out", chunk.null_.count);
  }
}

void DocumentReader::finish() {
  if (!options_.rules.checks_content) return;
  const FieldNames unused(unused_.begin(), unused_.end());
  for (std::size_t i = 0; saw_records_ && i < options_.fields.size(); ++i) {
    if (saw_field_[i]) continue;
    reject("--text-field {}: no record has it{}", options_.fields[i],
           unused.empty() ? "" : "; their other fields are " + quoted_names(unused));
  }
  // The flags also apply to --val, which may be plain text where --data is not, or the reverse.
  if (!options_.fields.empty() && !saw_records_ && saw_text_)
    notices_.print(input_name(files_[0]) + " is plain text, so --text-field does not apply to it");
  if (options_.raw && saw_records_)
    notices_.print("--raw applies to plain text, and not to records");
  if (!unused.empty()) notices_.print("fields not used: " + quoted_names(unused));
}

int64_t DocumentReader::stored_bytes_read() const {
  return closed_bytes_ + (file_.input ? file_.input->origin()->stored_bytes_read : 0);
}

}  // namespace kiln
