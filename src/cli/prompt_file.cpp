#include "cli/prompt_file.h"

#include <set>

#include "data/file_kind.h"
#include "data/paths.h"
#include "data/problem_forms.h"
#include "data/record_formats.h"
#include "data/records.h"
#include "infer/chat_request.h"
#include "infer/request_json.h"
#include "system/log.h"
#include "tokenizer/jinja/format.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::cli {
namespace {

using jinja::Kind;
using jinja::Value;

/// Removes the field of one of these names from the unread ones. Undefined if none is filled.
Value take_field(RecordFields& fields, const FieldNames& names) {
  const RecordFields::List filled = fields.filled(names);
  if (filled.size() > 1) {
    reject(R"(it has both "{}" and "{}"; --ignore-field leaves one out)", filled[0]->name,
           filled[1]->name);
  }
  for (RecordField* field : fields.present(names)) field->role = FieldRole::kOther;
  return filled.empty() ? Value() : filled[0]->value;
}

/// A CSV cell is a string, even where it spells a number.
ParsedJson cell_as_setting(const RecordField& field) {
  const std::string cell = field.value.bytes();
  const bool is_number =
      cell.find_first_not_of(" 0123456789.eE+-") == std::string::npos && ParsedJson::accept(cell);
  return is_number && field.key != "stop" ? ParsedJson::parse(cell) : ParsedJson(cell);
}

/// Turns the records of --prompts into requests. It knows fields by the names that training does.
class PromptReader {
 public:
  PromptReader(const GenerateFlags& flags, const Tokenizer& tokenizer, const Config& config)
      : flags_(flags),
        maker_(flags, tokenizer, config),
        forms_({.prompt_fields = flags.prompt_fields, .ignored_fields = flags.ignored_fields}) {}

  /// `text` is the record's JSON, whose keys keep their order for the template. A row of strings
  /// has none.
  PromptRecord read(const ParsedJson& record, const std::string& text, int64_t sample) {
    const Value whole =
        jinja::parse_json(text.empty() ? record.dump() : with_null_for_non_numbers(text));
    RecordFields fields(whole, flags_.ignored_fields);
    const bool is_request =
        flags_.prompt_fields.empty() &&
        (!fields.present(all_names({{"prompt"}, usual_fields::messages})).empty() ||
         fields.present(all_names({usual_fields::prompt, usual_fields::other_prompts})).empty());
    CompletionRequest request =
        is_request ? request_for_prompt(fields) : request_as_in_training(whole, fields);
    ParsedJson settings = ParsedJson::object();
    for (RecordField* field : fields.present(setting_names_)) {
      field->role = FieldRole::kOther;
      if (!text.empty() || field->is_filled())
        settings[field->key] = text.empty() ? cell_as_setting(*field) : record.at(field->name);
    }
    if (whole_field(settings, "n", 1, INT32_MAX).value_or(1) != 1)
      reject("n is not read here; give --samples");
    request.sampler.sample = sample;
    read_request_settings(settings, maker_.defaults(), sampling_choice(flags_.answer), request);
    if (const auto likeliest = whole_field(settings, "logprobs", 0, kMostLogprobs))
      request.logprobs = likeliest;
    PromptRecord result{std::move(request)};
    for (const RecordField& field : fields.all()) {
      if (field.is_ignored) continue;
      if (field.role == FieldRole::kNone && field.is_filled()) unused_.insert(field.name);
      result.fields.emplace_back(field.name,
                                 jinja::to_json(field.value, {.comma = ",", .colon = ":"}).bytes);
    }
    return result;
  }

  /// All that it uses or refuses.
  [[nodiscard]] FieldNames fields() const {
    return all_names({setting_names_, chat_names_, prompt_part_names_});
  }
  [[nodiscard]] FieldNames unused_fields() const { return {unused_.begin(), unused_.end()}; }

 private:
  /// For a record whose prompt is in other fields, such as "instruction" and "input".
  CompletionRequest request_as_in_training(const Value& record, RecordFields& fields) {
    FieldTally tally;
    Conversation asked = forms_.read(record, {}, tally).first;
    asked.messages.pop_back();
    for (const RecordField& field : fields.all()) {
      const bool is_seen =
          tally.has(FieldRole::kPrompt, field.name) || tally.has(FieldRole::kSystem, field.name) ||
          tally.has(FieldRole::kTools, field.name) || tally.has(FieldRole::kOther, field.name);
      if (is_seen) std::ignore = take_field(fields, {field.name});
    }
    if (flags_.chat)
      return maker_.for_chat(std::move(asked.messages), asked.tools,
                             Value::dict({Value("chat_template_kwargs")}, {asked.variables}));
    if (!asked.is_plain_pair) reject("training would read it as a chat, so it needs --chat");
    return maker_.for_text(asked.messages[0].content.value_or(""));
  }

  CompletionRequest request_for_prompt(RecordFields& fields) {
    const RecordFields::List prompts = fields.present({"prompt"});
    const Value prompt = prompts.empty() ? Value() : prompts[0]->value;
    std::ignore = take_field(fields, {"prompt"});
    Value messages = take_field(fields, usual_fields::messages);
    if (messages.is_null() ? !prompt.is(Kind::kString) && !prompt.is_list() : prompt.is_true())
      reject(R"(expected either a string in "prompt" or a list in "messages")");
    for (RecordField* part : fields.filled(prompt_part_names_)) {
      if (prompt.is(Kind::kString) && repeats(prompt.bytes(), part->value))
        part->role = FieldRole::kOther;
    }
    fields.refuse(prompt_part_names_, "is not part of its prompt, so the model would not see it");
    if (messages.is_null() && prompt.is(Kind::kString) && !flags_.chat) {
      fields.refuse(chat_names_, "is part of a chat, and needs --chat");
      return maker_.for_text(prompt.bytes());
    }
    if (messages.is_null()) {
      const Value turn = Value::dict({Value("role"), Value("content")}, {Value("user"), prompt});
      messages = prompt.is_list() ? prompt : Value::list({turn});
    }
    std::vector<Message> chat = read_chat(messages, take_field(fields, usual_fields::system));
    if (chat.back().role == "assistant")
      reject("its last message is the assistant's already; kiln eval --reward scores such chats");
    const Value kwargs = Value::dict(
        {Value("chat_template_kwargs"), Value("enable_thinking")},
        {take_field(fields, usual_fields::variables), take_field(fields, {"enable_thinking"})});
    return maker_.for_chat(std::move(chat), read_tools(take_field(fields, usual_fields::tools)),
                           kwargs);
  }

  const GenerateFlags& flags_;
  RequestMaker maker_;
  ProblemForms forms_;
  FieldNames setting_names_ = all_names({request_setting_names(), {"id", "n", "logprobs"}});
  FieldNames chat_names_ = all_names(
      {usual_fields::system, usual_fields::tools, usual_fields::variables, {"enable_thinking"}});
  /// Training builds a prompt from these too, or refuses them, so an answer without them is wrong.
  FieldNames prompt_part_names_ =
      all_names({usual_fields::prompt, usual_fields::other_prompts, usual_fields::input,
                 usual_fields::history, usual_fields::material, usual_fields::media});
  std::set<std::string> unused_;
};

/// A file is JSON unless its name, its first bytes or --format say that it is a table.
TextOptions reading_for(const Path& path, TextOptions reading) {
  if (reading.format == TextFormat::kPlain)
    reject("--prompts takes records, and not --format text");
  if (reading.format != TextFormat::kAuto) return reading;
  const TextFormat named = format_by_name(path, reading.rules);
  reading.format =
      named == TextFormat::kCsv || named == TextFormat::kTsv ? named : TextFormat::kJson;
  return reading;
}

}  // namespace

std::vector<PromptRecord> read_prompt_file(const GenerateFlags& flags, const Tokenizer& tokenizer,
                                           const Config& config) {
  PromptReader reader(flags, tokenizer, config);
  Notices notices;
  const FieldNames needed =
      flags.prompt_fields.empty()
          ? all_names({usual_fields::prompt, usual_fields::messages, usual_fields::other_prompts})
          : flags.prompt_fields;
  std::vector<PromptRecord> all;
  for (const Path& path : expand_paths({flags.prompts}, "--prompts")) {
    const DataFile file = open_with_all_columns(path, reading_for(path, flags.text.reading), needed,
                                                notices, reader.fields(), flags.ignored_fields);
    while (const std::optional<RecordBatch> batch =
               file.records ? file.records->next() : std::nullopt) {
      require_all_columns(*batch, flags.ignored_fields);
      auto raw = batch->records.begin();
      batch->for_each([&](const ParsedJson& record, const std::string& place) {
        try {
          all.push_back(reader.read(record, (raw++)->json, std::ssize(all) * flags.samples));
        } catch (const InputError& error) {
          reject("{}: {}", place, error.what());
        }
        all.back().place = place;
      });
    }
  }
  if (all.empty()) reject("--prompts {} has no prompts", flags.prompts);
  if (!reader.unused_fields().empty())
    notice_once("the model does not see the fields " + quoted_names(reader.unused_fields()));
  return all;
}

}  // namespace kiln::cli
