// `kiln generate --prompts`.

#include <algorithm>
#include <set>

#include "cli/generate.h"
#include "data/records.h"
#include "infer/chat_request.h"
#include "infer/request_json.h"
#include "system/log.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::cli {
namespace {

using jinja::Kind;
using jinja::Value;

constexpr std::array kChatFields{"system", "system_prompt", "tools", "chat_template_kwargs",
                                 "enable_thinking"};
constexpr std::array kOtherRecordFields{"prompt", "messages", "id", "n", "logprobs"};
/// Training and other programs build a prompt from these too, so an answer without them is wrong.
constexpr std::array kPromptParts{"input",         "context",     "instruction", "question",
                                  "history",       "documents",   "image",       "images",
                                  "conversations", "conversation"};

/// All fields that are used or refused.
std::vector<std::string> known_fields() {
  std::vector<std::string> names = request_setting_names();
  names.insert(names.end(), kChatFields.begin(), kChatFields.end());
  names.insert(names.end(), kOtherRecordFields.begin(), kOtherRecordFields.end());
  names.insert(names.end(), kPromptParts.begin(), kPromptParts.end());
  return names;
}

/// A table's writer gives a record all columns, and leaves those empty that it lacks.
bool is_filled(const Value& value) { return value.is_number() || value.is_true(); }

/// Turns the records of --prompts into requests.
class PromptReader {
 public:
  PromptReader(const GenerateFlags& flags, const Tokenizer& tokenizer, const Config& config)
      : flags_(flags), maker_(flags, tokenizer, config) {}

  struct Line {
    CompletionRequest request;
    Json id;
  };

  /// `text` is the record's JSON, whose keys keep their order for the template.
  Line read(const ParsedJson& parsed, const std::string& text, int64_t sample) {
    const Value record = with_known_names(jinja::parse_json(text));
    ParsedJson settings = ParsedJson::object();
    for (const auto& field : parsed.items()) settings[known_name(field.key())] = field.value();
    if (whole_field(settings, "n", 1, INT32_MAX).value_or(1) != 1)
      reject("n is not read here; give --samples");
    CompletionRequest request = request_for_prompt(record);
    request.sampler.sample = sample;
    read_request_settings(settings, maker_.defaults(), sampling_choice(flags_.answer), request);
    if (const auto likeliest = whole_field(settings, "logprobs", 0, kMostLogprobs))
      request.logprobs = likeliest;
    return {std::move(request), Json::parse(settings.value("id", ParsedJson()).dump())};
  }

  [[nodiscard]] const std::vector<std::string>& fields() const { return known_; }
  [[nodiscard]] std::vector<std::string> unused_fields() const {
    return {unused_.begin(), unused_.end()};
  }

 private:
  /// The name as kiln spells it, whatever its case.
  std::string known_name(const std::string& name) {
    const auto found = std::ranges::find_if(
        known_, [&](const std::string& known) { return is_same_name(name, known); });
    if (found == known_.end()) unused_.insert(name);
    return found == known_.end() ? name : *found;
  }

  Value with_known_names(const Value& record) {
    std::vector<Value> names;
    for (const Value& name : record.keys()) names.emplace_back(known_name(name.bytes()));
    Value renamed = Value::dict(names, record.items());
    if (renamed.keys().size() < names.size()) reject("two of its fields differ only in case");
    return renamed;
  }

  static void reject_prompt_parts(const Value& record) {
    for (const char* name : kPromptParts) {
      const Value part = record[name];
      const bool is_in_prompt = part.is(Kind::kString) &&
                                record["prompt"].bytes().find(part.bytes()) != std::string::npos;
      if (is_filled(part) && !is_in_prompt) {
        reject(R"(the model would not see "{}"; put it into "prompt" or "messages", or rename it)",
               name);
      }
    }
  }

  CompletionRequest request_for_prompt(const Value& record) {
    const Value prompt = record["prompt"];
    const bool has_prompt = prompt.is(Kind::kString) || prompt.is_list();
    if (has_prompt == !record["messages"].is_null())
      reject(R"(expected either a string in "prompt" or a list in "messages")");
    reject_prompt_parts(record);
    if (prompt.is(Kind::kString) && !flags_.chat) {
      for (const char* name : kChatFields) {
        if (is_filled(record[name])) reject(R"("{}" is part of a chat, and needs --chat)", name);
      }
      return maker_.for_text(prompt.bytes());
    }
    Value messages = has_prompt ? prompt : record["messages"];
    if (prompt.is(Kind::kString))
      messages =
          Value::list({Value::dict({Value("role"), Value("content")}, {Value("user"), prompt})});
    if (is_filled(record["system"]) && is_filled(record["system_prompt"]))
      reject(R"(it has both "system" and "system_prompt")");
    std::vector<Message> chat =
        read_chat(messages, record[is_filled(record["system"]) ? "system" : "system_prompt"]);
    if (chat.back().role == "assistant")
      reject(
          "its last message is the assistant's already; kiln eval --exact-match scores such chats");
    return maker_.for_chat(std::move(chat), read_tools(record["tools"]), record);
  }

  const GenerateFlags& flags_;
  RequestMaker maker_;
  std::vector<std::string> known_ = known_fields();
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
      open_data_file(flags.prompts, {TextFormat::kJson}, reader.fields(), notices);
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
  ModelSource model(flags.model, flags.base);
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
