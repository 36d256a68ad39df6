// Gives a tokenizer and its files what a model that is trained on chats needs.

#include <algorithm>

#include "system/log.h"
#include "tokenizer/chat_renderer.h"
#include "tokenizer/chat_template.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

constexpr const char* kChatMl =
    R"({% for message in messages %}
{{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
)";

bool has_added_token(const EncodingRules& rules, std::string_view name) {
  const auto is_it = [&](const AddedToken& token) { return token.text == name; };
  return std::any_of(rules.added.all().begin(), rules.added.all().end(), is_it) ||
         std::any_of(rules.normalized_added.all().begin(), rules.normalized_added.all().end(),
                     is_it);
}

void add_special_tokens(const std::vector<std::string>& names, Vocabulary& known,
                        ParsedJson& config) {
  ParsedJson json = ParsedJson::parse(known.files.at(kTokenizerName));
  int64_t next_id = known.size;
  for (const std::string& name : names) {
    const int64_t id = json.at("model").at("vocab").value(name, next_id);
    if (id == next_id) ++next_id;
    ParsedJson entry = added_token_json(name, id, true);
    entry["normalized"] = false;
    json["added_tokens"].push_back(entry);
    entry.erase("id");
    if (config.contains("added_tokens_decoder"))
      config["added_tokens_decoder"][std::to_string(id)] = entry;
  }
  Vocabulary grown = parse_hf_tokenizer(json, kTokenizerName).known;
  known.size = grown.size;
  known.token_bytes = std::move(grown.token_bytes);
  known.special = std::move(grown.special);
  known.rules = grown.rules;
  known.files[kTokenizerName] = json.dump() + "\n";
}

Vocabulary with_template(Vocabulary known, const std::string& source) {
  ParsedJson config = ParsedJson::parse(known.files.at(kTokenizerConfigName));
  config.erase("chat_template");
  std::vector<std::string> missing;
  for (const char* name : {"<|im_start|>", "<|im_end|>"}) {
    if (source.find(name) != std::string::npos && !has_added_token(*known.rules, name))
      missing.emplace_back(name);
  }
  if (!missing.empty()) add_special_tokens(missing, known, config);
  known.chat_templates = {{"default", source}};
  known.files[kChatTemplateName] = source;
  known.files[kTokenizerConfigName] = config.dump(2) + "\n";
  return known;
}

}  // namespace

Tokenizer for_chat(const Tokenizer& tokenizer, const std::optional<Path>& template_file) {
  std::ignore = tokenizer.encoder(true, "a chat");
  Vocabulary known = tokenizer.vocabulary();
  if (template_file) {
    known = with_template(std::move(known), read_template_file(*template_file));
  } else if (known.chat_templates.empty()) {
    notice_once("the model has no chat template, so it gets ChatML");
    // A model that has always seen a start token needs it in chats too.
    const bool has_start = known.prefix && known.prefix == known.bos;
    known =
        with_template(std::move(known), std::string(has_start ? "{{ bos_token }}" : "") + kChatMl);
  }
  const std::vector<int32_t> stops = ChatTemplate(Tokenizer(known), template_file).stop_tokens();
  known.stop_tokens = stops;
  std::string& generation = known.files[kGenerationConfigName];
  ParsedJson json = generation.empty() ? ParsedJson::object() : ParsedJson::parse(generation);
  json["eos_token_id"] = stops.size() == 1 ? ParsedJson(stops[0]) : ParsedJson(stops);
  // With this mark, readers would take the file for a stale copy of the model's config.
  json.erase("_from_model_config");
  generation = json.dump(2) + "\n";
  return Tokenizer(std::move(known));
}

}  // namespace kiln
