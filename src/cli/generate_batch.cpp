// `kiln generate --prompts`.

#include <set>

#include "cli/generate.h"
#include "data/record_fields.h"
#include "data/record_formats.h"
#include "data/records.h"
#include "infer/chat_request.h"
#include "infer/request_json.h"
#include "system/log.h"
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

/// Turns the records of --prompts into requests. It knows fields by the names that training does.
class PromptReader {
 public:
  PromptReader(const GenerateFlags& flags, const Tokenizer& tokenizer, const Config& config)
      : flags_(flags), maker_(flags, tokenizer, config) {}

  struct Line {
    CompletionRequest request;
    Json id;
  };

  /// `text` is the record's JSON, whose keys keep their order for the template.
  Line read(const ParsedJson& record, const std::string& text, int64_t sample) {
    RecordFields fields(jinja::parse_json(with_null_for_non_numbers(text)), flags_.ignored_fields);
    CompletionRequest request = request_for_prompt(fields);
    ParsedJson settings = ParsedJson::object();
    for (RecordField* field : fields.present(setting_names_)) {
      settings[field->key] = record.at(field->name);
      field->role = FieldRole::kOther;
    }
    if (whole_field(settings, "n", 1, INT32_MAX).value_or(1) != 1)
      reject("n is not read here; give --samples");
    request.sampler.sample = sample;
    read_request_settings(settings, maker_.defaults(), sampling_choice(flags_.answer), request);
    if (const auto likeliest = whole_field(settings, "logprobs", 0, kMostLogprobs))
      request.logprobs = likeliest;
    for (const RecordField& field : fields.all()) {
      if (field.role == FieldRole::kNone && !field.is_ignored && field.is_filled())
        unused_.insert(field.name);
    }
    return {std::move(request), Json::parse(settings.value("id", ParsedJson()).dump())};
  }

  /// All that it uses or refuses.
  [[nodiscard]] FieldNames fields() const {
    return all_names({setting_names_, chat_names_, prompt_part_names_});
  }
  [[nodiscard]] FieldNames unused_fields() const { return {unused_.begin(), unused_.end()}; }

 private:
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
      reject(
          "its last message is the assistant's already; kiln eval --exact-match scores such chats");
    const Value kwargs = Value::dict(
        {Value("chat_template_kwargs"), Value("enable_thinking")},
        {take_field(fields, usual_fields::variables), take_field(fields, {"enable_thinking"})});
    return maker_.for_chat(std::move(chat), read_tools(take_field(fields, usual_fields::tools)),
                           kwargs);
  }

  const GenerateFlags& flags_;
  RequestMaker maker_;
  FieldNames setting_names_ = all_names({request_setting_names(), {"id", "n", "logprobs"}});
  FieldNames chat_names_ = all_names(
      {usual_fields::system, usual_fields::tools, usual_fields::variables, {"enable_thinking"}});
  /// Training builds a prompt from these too, or refuses them, so an answer without them is wrong.
  FieldNames prompt_part_names_ =
      all_names({usual_fields::prompt, usual_fields::other_prompts, usual_fields::input,
                 usual_fields::history, usual_fields::material, usual_fields::media});
  std::set<std::string> unused_;
};

template <class Work>
void at_place(const std::string& place, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    reject("{}: {}", place, error.what());
  }
}

struct PromptFile {
  std::vector<CompletionRequest> requests;  ///< `--samples` for each record.
  std::vector<std::string> places;
  std::vector<Json> ids;
};

PromptFile read_prompt_file(const GenerateFlags& flags, const Tokenizer& tokenizer,
                            const Config& config) {
  PromptReader reader(flags, tokenizer, config);
  Notices notices;
  const DataFile file =
      open_data_file(flags.prompts, {TextFormat::kJson},
                     all_names({{"prompt"}, usual_fields::messages}), notices, reader.fields());
  PromptFile all;
  while (const std::optional<RecordBatch> batch = file.records->next()) {
    auto raw = batch->records.begin();
    batch->for_each([&](const ParsedJson& record, const std::string& place) {
      const std::string& text = (raw++)->json;
      at_place(place, [&] {
        auto [request, id] =
            reader.read(record, text.empty() ? record.dump() : text, std::ssize(all.requests));
        add_samples(std::move(request), flags.samples, all.requests);
        all.ids.push_back(std::move(id));
      });
      all.places.push_back(place);
    });
  }
  if (all.requests.empty()) reject("--prompts {} has no prompts", flags.prompts);
  if (!reader.unused_fields().empty())
    notice_once("the model does not see the fields " + quoted_names(reader.unused_fields()));
  return all;
}

}  // namespace

void generate_for_file(const GenerateFlags& flags) {
  std::optional<FileWriter> out;
  if (!flags.out.empty()) out.emplace(flags.out);
  ModelSource model = flags.open();
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, TokenizerUse::kEncoding);
  const PromptFile file = read_prompt_file(flags, tokenizer, model.config());
  BatchGenerator generator(flags.compute.open_for_generation(), model, tokenizer.vocab(),
                           limits_for(file.requests, flags.limits));
  for (std::size_t i = 0; i < file.places.size(); ++i)
    at_place(file.places[i], [&] { generator.check(file.requests[i * flags.samples]); });
  Json samples;
  const auto add_answer = [&](std::size_t index, const CompletionPart& answer) {
    samples.push_back(answer_json(answer, file.requests[index].logprobs.has_value()));
    if (std::ssize(samples) < flags.samples) return;
    Json line = flags.samples > 1 ? with_samples(samples) : samples[0];
    if (const Json& id = file.ids[index / flags.samples]; !id.is_null()) line["id"] = id;
    if (out) {
      out->write(to_line(line) + "\n");
    } else {
      print_now(to_line(line) + "\n");
    }
    samples.clear();
  };
  complete_all(generator, tokenizer, file.requests, add_answer);
  if (out) out->commit();
}

}  // namespace kiln::cli
