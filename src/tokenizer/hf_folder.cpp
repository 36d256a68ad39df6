#include "tokenizer/hf_folder.h"

#include <algorithm>
#include <set>

#include "core/format_bytes.h"
#include "core/parse.h"
#include "tokenizer/hf_tokenizer.h"
#include "tokenizer/sentencepiece.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// In the order in which Transformers gives ids to those that the vocabulary lacks.
constexpr std::array kRoles{"bos_token", "eos_token", "unk_token", "sep_token",
                            "pad_token", "cls_token", "mask_token"};
constexpr const char* kDefaultTemplate = "default";

std::string text_of(const Path& path) {
  constexpr int64_t kLargest = 256 << 20;
  const MappedFile file(path);
  if (file.size() > kLargest) {
    reject("{} has {}, and a tokenizer's file may have at most {}", file.name(),
           format_bytes(file.size()), format_bytes(kLargest));
  }
  return std::string(file.text());
}

/// Drops a byte-order mark and turns CRLF and CR into LF, as Python does for Transformers.
std::string plain_text_of(const Path& path) {
  static const Regex mark(R"(\A\x{feff})");
  static const Regex line_end(R"(\r\n?)");
  const std::string text = text_of(path);
  if (utf8_length(text) < text.size()) reject("{} is not UTF-8; save it as that", path.string());
  return replaced(replaced(text, mark, ""), line_end, "\n");
}

std::string dumped(const ParsedJson& json, int indent) { return json.dump(indent) + "\n"; }

/// Null if there is no such field.
const ParsedJson& field_of(const ParsedJson& object, const char* name) {
  static const ParsedJson none;
  const auto found = object.find(name);
  return found == object.end() ? none : *found;
}

/// A config names a token by its text, or by an object that has the text and its options.
std::string content_of(const ParsedJson& token) {
  const ParsedJson& content = token.is_object() ? field_of(token, "content") : token;
  return content.is_string() ? content.get<std::string>() : "";
}

/// An entry of `added_tokens`, with the options that a config gives the token.
ParsedJson entry_for(const ParsedJson& token, int64_t id, bool special) {
  ParsedJson entry = added_token_json(content_of(token), id, special);
  for (const char* option : {"single_word", "lstrip", "rstrip", "normalized"}) {
    if (field_of(token, option).is_boolean()) entry[option] = token.at(option);
  }
  return entry;
}

ParsedJson template_adding(const std::string& name, int32_t id, bool before) {
  const ParsedJson token{{"SpecialToken", {{"id", name}, {"type_id", 0}}}};
  const ParsedJson first{{"Sequence", {{"id", "A"}, {"type_id", 0}}}};
  const ParsedJson second{{"Sequence", {{"id", "B"}, {"type_id", 0}}}};
  return {{"type", "TemplateProcessing"},
          {"single", before ? ParsedJson{token, first} : ParsedJson{first, token}},
          {"pair", before ? ParsedJson{token, first, token, second}
                          : ParsedJson{first, token, second, token}},
          {"special_tokens", {{name, {{"id", name}, {"ids", {id}}, {"tokens", {name}}}}}}};
}

/// Puts together what the files say, as Transformers does.
class FolderReader {
 public:
  /// With no folder, the tokenizer stands alone.
  FolderReader(std::string source, std::optional<Path> folder)
      : source_(std::move(source)), folder_(std::move(folder)) {
    config_ = companion(kTokenizerConfigName);
    // The map is the older place for these names, and has no say beside a newer config.
    for (const ParsedJson map = companion(kSpecialTokensName); const auto& item : map.items()) {
      if (!config_.contains("added_tokens_decoder") || !config_.contains(item.key()))
        config_[item.key()] = item.value();
    }
  }

  Vocabulary from_json(std::string text) {
    json_ = parse_json_object(text, source_);
    return read([&] { return add_named_tokens(tokens_that_text_may_have()); }, std::move(text));
  }

  Vocabulary from_sentencepiece(std::string_view bytes) {
    SentencePieceModel model = read_sentencepiece(bytes, source_);
    json_ = std::move(model.json);
    // Llama's and Gemma's classes in Transformers keep all spaces, whatever the file asks for.
    if (model.removes_extra_spaces && !is_class("LlamaTokenizer") && !is_class("GemmaTokenizer")) {
      reject(
          "{} removes extra spaces, which kiln does not do; give another tokenizer with "
          "--tokenizer",
          source_);
    }
    const ParsedJson& vocab = json_.at("model").at("vocab");
    for (const char* name : {"<s>", "<bos>"}) {
      if (vocab.contains(name)) config_.emplace("bos_token", name);
    }
    config_.emplace("add_bos_token", config_.contains("bos_token"));
    config_.emplace("legacy", false);
    return read([&] {
      add_named_tokens(named_tokens());
      add_post_processor();
      return true;
    });
  }

  Vocabulary from_vocab_and_merges(const Path& vocab) {
    const std::string merges = plain_text_of(vocab.parent_path() / kMergesName);
    ParsedJson pairs = ParsedJson::array();
    for (std::string_view rest = merges; !rest.empty();) {
      std::string_view line = take_line(rest);
      line = line.substr(0, line.find_last_not_of(" \t") + 1);
      if (!line.empty() && !line.starts_with("#version")) pairs.push_back(line);
    }
    ParsedJson names = parse_json_object(text_of(vocab), vocab);
    // Beside its 256 bytes, a vocabulary with no merges can only have special tokens.
    constexpr std::size_t kMostWithoutMerges = 512;
    if (pairs.empty() && names.size() > kMostWithoutMerges)
      reject("{} has {} tokens and no merges; is merges.txt cut short?", source_, names.size());
    json_ = byte_level_json(std::move(names), std::move(pairs));
    return read([&] {
      follow_class();
      std::vector<ParsedJson> tokens = named_tokens();
      if (json_.at("model").at("vocab").contains(kEndOfText) ||
          field_of(config_, "eos_token").is_null())
        tokens.emplace_back(kEndOfText);
      add_named_tokens(tokens);
      add_post_processor();
      return true;
    });
  }

 private:
  [[nodiscard]] std::optional<Path> path_of(const char* name) const {
    if (!folder_ || !fs::exists(*folder_ / name)) return std::nullopt;
    return *folder_ / name;
  }

  /// Empty if there is no such file.
  [[nodiscard]] ParsedJson companion(const char* name) const {
    const std::optional<Path> path = path_of(name);
    return path ? parse_json_object(text_of(*path), *path) : ParsedJson::object();
  }

  /// `complete` adds what the tokenizer's own file cannot say, and returns whether there was any.
  /// `text` is that of the tokenizer.json, if there is one.
  Vocabulary read(const std::function<bool()>& complete,
                  std::optional<std::string> text = std::nullopt) try {
    bool changed = add_listed_tokens();
    changed = add_prefix_space() || changed;
    changed = follow_legacy() || changed;
    changed = complete() || changed;
    parsed_ = parse_hf_tokenizer(json_, source_);
    Vocabulary& known = parsed_.known;
    known.files[kTokenizerName] = text && !changed ? std::move(*text) : dumped(json_, -1);
    find_roles();
    read_chat_templates();
    known.files[kTokenizerConfigName] = saved_config();
    if (const auto path = path_of(kSpecialTokensName))
      known.files[kSpecialTokensName] = dumped(companion(kSpecialTokensName), 2);
    return std::move(known);
  } catch (const ParsedJson::exception& error) {
    reject_json(source_, error);
  }

  /// The tokens that the config gives a role, or lists as special.
  [[nodiscard]] std::vector<ParsedJson> named_tokens() const {
    std::vector<ParsedJson> tokens;
    tokens.reserve(kRoles.size());
    for (const char* role : kRoles) tokens.push_back(field_of(config_, role));
    for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
      for (const ParsedJson& token : field_of(config_, list)) tokens.push_back(token);
    }
    std::erase_if(tokens, [](const ParsedJson& token) { return content_of(token).empty(); });
    return tokens;
  }

  /// Adds the tokens that a template or the data would spell. A pad token that the vocabulary lacks
  /// would only make it larger than the model's.
  [[nodiscard]] std::vector<ParsedJson> tokens_that_text_may_have() const {
    std::vector<ParsedJson> tokens = named_tokens();
    std::erase_if(tokens, [&](const ParsedJson& token) {
      const auto has = [&](const char* role) { return field_of(config_, role) == token; };
      return std::any_of(kRoles.begin(), kRoles.end(), has) && !has("bos_token") &&
             !has("eos_token");
    });
    return tokens;
  }

  /// A config that names no class may be any model's.
  [[nodiscard]] bool is_class(std::string_view name) const {
    const std::string type = content_of(field_of(config_, "tokenizer_class"));
    return type.empty() || type.starts_with(name);
  }

  /// Returns false if the tokenizer has that added token already.
  bool add_token(const ParsedJson& entry) {
    if (added_ids_.empty()) {
      for (const ParsedJson& token : field_of(json_, "added_tokens"))
        added_ids_[content_of(token)] = token.at("id").get<int32_t>();
    }
    if (!added_ids_.emplace(content_of(entry), entry.at("id").get<int32_t>()).second) return false;
    json_["added_tokens"].push_back(entry);
    return true;
  }

  /// Adds the tokens of `added_tokens_decoder`, or else of added_tokens.json. Returns whether any
  /// was new.
  bool add_listed_tokens() {
    std::map<int64_t, ParsedJson> entries;
    for (const auto& item : field_of(config_, "added_tokens_decoder").items()) {
      const int64_t id = parse_exactly<int32_t>(item.key()).value_or(-1);
      entries[id] = entry_for(item.value(), id, field_of(item.value(), "special") == true);
    }
    if (!config_.contains("added_tokens_decoder")) {
      std::map<std::string, ParsedJson> special;
      for (const ParsedJson& token : named_tokens()) special.emplace(content_of(token), token);
      for (const ParsedJson listed = companion(kAddedTokensName);
           const auto& item : listed.items()) {
        const int64_t id = whole_number(item.value(), 0, INT32_MAX, kAddedTokensName, item.key());
        const bool is_special = special.contains(item.key());
        entries[id] =
            entry_for(is_special ? special.at(item.key()) : ParsedJson(item.key()), id, is_special);
      }
    }
    bool any = false;
    for (const auto& [id, entry] : entries) any = add_token(entry) || any;
    return any;
  }

  /// Returns whether the config asks for a prefix space that the tokenizer lacked.
  bool add_prefix_space() {
    const ParsedJson& step = field_of(json_, "pre_tokenizer");
    if (field_of(config_, "add_prefix_space") != true || field_of(step, "type") != "ByteLevel" ||
        field_of(step, "add_prefix_space") == true)
      return false;
    json_["pre_tokenizer"]["add_prefix_space"] = true;
    return true;
  }

  /// Llama 2's kind of file puts a space after each special token. With `"legacy": false`, Llama's
  /// class puts one only at the start of the text, and with `"add_prefix_space": false` none.
  /// Returns whether that changes the tokenizer.
  bool follow_legacy() {
    const bool never = field_of(config_, "add_prefix_space") == false;
    if (!is_class("LlamaTokenizer") || (!never && field_of(config_, "legacy") != false))
      return false;
    const ParsedJson wanted{{"type", "Metaspace"},
                            {"replacement", "▁"},
                            {"prepend_scheme", never ? "never" : "first"},
                            {"split", false}};
    const ParsedJson& normalizer = field_of(json_, "normalizer");
    const ParsedJson& steps = field_of(normalizer, "normalizers");
    const ParsedJson& splitter = field_of(json_, "pre_tokenizer");
    const bool prepends = splitter.is_null() && steps.size() == 2 &&
                          field_of(steps.at(0), "prepend") == "▁" &&
                          field_of(steps.at(1), "content") == "▁";
    const bool is_metaspace = normalizer.is_null() && field_of(splitter, "replacement") == "▁";
    if ((!prepends && !is_metaspace) || splitter == wanted) return false;
    json_["normalizer"] = nullptr;
    json_["pre_tokenizer"] = wanted;
    const ParsedJson& decoders = field_of(field_of(json_, "decoder"), "decoders");
    if (never && !decoders.empty() && field_of(decoders.back(), "type") == "Strip")
      json_["decoder"]["decoders"].erase(decoders.size() - 1);
    return true;
  }

  /// vocab.json does not say how text is cut into words. The config's class does.
  void follow_class() {
    const std::string type = content_of(field_of(config_, "tokenizer_class"));
    if (const bool is_newer = type.starts_with("Qwen3_5Tokenizer");
        is_newer || type.starts_with("Qwen2Tokenizer")) {
      json_["normalizer"] = {{"type", "NFC"}};
      json_["pre_tokenizer"]["use_regex"] = false;
      const ParsedJson split{{"type", "Split"},
                             {"pattern", {{"Regex", is_newer ? kQwen35Pattern : kQwenPattern}}},
                             {"behavior", "Isolated"},
                             {"invert", false}};
      json_["pre_tokenizer"] = {{"type", "Sequence"},
                                {"pretokenizers", {split, json_["pre_tokenizer"]}}};
    } else if (!is_class("GPT2Tokenizer") && !is_class("CodeGenTokenizer")) {
      reject(
          "{} does not say how text is cut into words, and kiln does not know its tokenizer_class "
          "{}; save it with Transformers, and give that tokenizer.json with --tokenizer",
          source_, excerpt(type));
    }
  }

  /// Makes these special tokens, with new ids if the vocabulary lacks them. Returns whether any was
  /// not an added token yet.
  bool add_named_tokens(const std::vector<ParsedJson>& tokens) {
    const ParsedJson& vocab = field_of(field_of(json_, "model"), "vocab");
    if (!vocab.is_object()) return false;  // The parser names the fault.
    auto next_id = static_cast<int64_t>(vocab.size());
    for (const ParsedJson& token : field_of(json_, "added_tokens"))
      next_id = std::max(next_id, token.at("id").get<int32_t>() + int64_t{1});
    bool any = false;
    for (const ParsedJson& token : tokens) {
      const std::string name = content_of(token);
      if (!add_token(entry_for(token, vocab.value(name, next_id), true))) continue;
      any = true;
      if (!vocab.contains(name)) ++next_id;
    }
    return any;
  }

  /// Of the three kinds of file, only tokenizer.json says what goes around a text.
  void add_post_processor() {
    ParsedJson steps = ParsedJson::array();
    for (const std::string role : {"bos_token", "eos_token"}) {
      if (field_of(config_, ("add_" + role).c_str()) != true) continue;
      const std::string name = content_of(config_.value(role, ParsedJson(kEndOfText)));
      if (added_ids_.contains(name))
        steps.push_back(template_adding(name, added_ids_.at(name), role == "bos_token"));
    }
    if (steps.size() == 2) {
      for (const char* part : {"single", "pair"}) steps[0][part].push_back(steps[1][part].back());
      steps[0]["special_tokens"].update(steps[1]["special_tokens"]);
    }
    if (!steps.empty()) json_["post_processor"] = steps[0];
  }

  [[nodiscard]] std::optional<int32_t> id_named(const std::string& name) const {
    const auto found = parsed_.ids.find(name);
    return found == parsed_.ids.end() ? std::nullopt : std::optional(found->second);
  }

  [[nodiscard]] std::optional<int32_t> id_in_role(const char* role) const {
    const std::string name = content_of(field_of(config_, role));
    return name.empty() ? std::nullopt : id_named(name);
  }

  [[nodiscard]] std::string name_of(int32_t id) const {
    for (const auto& [name, known] : parsed_.ids) {
      if (known == id) return name;
    }
    reject("{}: no token has the id {}", source_, id);
  }

  /// A config's `eos_token_id`, which is a number or a list. A model's config often keeps its
  /// class's default, which is no end token of this tokenizer; there only added tokens count.
  [[nodiscard]] std::vector<int32_t> end_ids_in(const ParsedJson& config, bool may_be_stale) const {
    std::vector<int32_t> ids;
    for (const ParsedJson& id : field_of(config, "eos_token_id")) {
      if (id.is_number_unsigned() && id.get<uint64_t>() < parsed_.added.size() &&
          (!may_be_stale || parsed_.added[id.get<std::size_t>()]))
        ids.push_back(id.get<int32_t>());
    }
    return ids;
  }

  void find_roles() {
    Vocabulary& known = parsed_.known;
    ParsedJson generation = companion(kGenerationConfigName);
    std::vector<int32_t> ends =
        end_ids_in(generation, field_of(generation, "_from_model_config") == true);
    const std::set<int32_t> in_generation(ends.begin(), ends.end());
    const ParsedJson model = companion(kModelConfigName);
    for (const ParsedJson* part : {&model, &field_of(model, "text_config")}) {
      for (const int32_t id : end_ids_in(*part, true)) ends.push_back(id);
    }

    std::optional<int32_t> end = id_in_role("eos_token");
    for (const char* usual : {kEndOfText, "</s>", "<eos>", "<|end_of_text|>"}) {
      if (!end) end = id_named(usual);
    }
    if (!end && ends.empty()) {
      reject("{}: no token ends a text; expected {}, </s> or <eos>, or an eos_token in {}", source_,
             kEndOfText, kTokenizerConfigName);
    }
    known.end_of_text = end ? *end : ends[0];
    known.pad = id_in_role("pad_token");
    known.bos = config_.contains("bos_token") ? id_in_role("bos_token")
                                              : known.prefix.value_or(known.end_of_text);
    // Checkpoints that were trained with end-of-text alone between documents name it as both.
    known.document_start = known.bos == known.end_of_text
                               ? known.end_of_text
                               : known.prefix.value_or(known.end_of_text);

    std::set<int32_t> stops(ends.begin(), ends.end());
    stops.insert(known.end_of_text);
    known.stop_tokens.assign(stops.begin(), stops.end());
    // Transformers stops by this file alone, so it gets all of them.
    if (generation.empty() && stops.size() == 1) return;
    if (stops != in_generation)
      generation["eos_token_id"] =
          stops.size() == 1 ? ParsedJson(*stops.begin()) : ParsedJson(stops);
    known.files[kGenerationConfigName] = dumped(generation, 2);
  }

  /// Files take the place of all templates in the config.
  void read_chat_templates() {
    NamedTexts& templates = parsed_.known.chat_templates;
    if (const auto path = path_of(kChatTemplateName))
      templates[kDefaultTemplate] = plain_text_of(*path);
    if (const auto more = path_of(kMoreChatTemplatesName)) {
      for (const Path& path : std::set<Path>(fs::directory_iterator(*more), {})) {
        if (path.extension() == ".jinja") templates[path.stem()] = plain_text_of(path);
      }
    }
    if (templates.size() == 1 && templates.contains(kDefaultTemplate)) {
      parsed_.known.files[kChatTemplateName] = templates.at(kDefaultTemplate);
      config_.erase("chat_template");
      return;
    }
    // Several are saved in the config, so that a checkpoint has no folder within it.
    if (!templates.empty()) config_["chat_template"] = ParsedJson::array();
    for (const auto& [name, text] : templates)
      config_["chat_template"].push_back({{"name", repaired_utf8(name)}, {"template", text}});
    for (const ParsedJson& entry : field_of(config_, "chat_template")) {
      if (entry.is_string()) {
        templates[kDefaultTemplate] = entry.get<std::string>();
      } else {
        templates[entry.at("name").get<std::string>()] = entry.at("template").get<std::string>();
      }
    }
  }

  [[nodiscard]] std::string saved_config() const {
    const Vocabulary& known = parsed_.known;
    ParsedJson config = config_;
    // A model's own class would build its pipeline anew, and may then give other ids than the file.
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
    config.erase("auto_map");
    config.emplace("model_input_names", ParsedJson{"input_ids", "attention_mask"});
    // "No limit" is written as 10³⁰, which the JSON library can only hold rounded.
    if (field_of(config, "model_max_length") > 1e20) config.erase("model_max_length");
    if (id_named(content_of(field_of(config, "eos_token"))) != known.end_of_text)
      config["eos_token"] = name_of(known.end_of_text);
    if (known.bos) config.emplace("bos_token", name_of(*known.bos));
    return dumped(config, 2);
  }

  std::string source_;
  std::optional<Path> folder_;
  ParsedJson config_, json_;
  std::map<std::string, int32_t> added_ids_;
  HfTokenizer parsed_;
};

}  // namespace

Vocabulary read_hf_folder(const Path& file) {
  if (file.filename() == kVocabName) {
    return FolderReader(file.string() + " with merges.txt", file.parent_path())
        .from_vocab_and_merges(file);
  }
  FolderReader reader(file, file.parent_path());
  return file.extension() == ".model" ? reader.from_sentencepiece(text_of(file))
                                      : reader.from_json(text_of(file));
}

Vocabulary read_hf_json(std::string text, const std::string& source) {
  return FolderReader(source, std::nullopt).from_json(std::move(text));
}

Vocabulary with_start_token_added(Vocabulary known) {
  ParsedJson config = ParsedJson::parse(known.files.at(kTokenizerConfigName));
  const int32_t start = known.document_start;
  if (known.prefix != start || known.suffix) {
    ParsedJson json = ParsedJson::parse(known.files.at(kTokenizerName));
    std::string name = known.token_bytes.at(start);
    for (const auto& item : json.at("model").at("vocab").items()) {
      if (item.value() == start) name = item.key();
    }
    for (const ParsedJson& token : field_of(json, "added_tokens")) {
      if (token.at("id") == start) name = content_of(token);
    }
    json["post_processor"] = template_adding(repaired_utf8(name), start, true);
    known.files[kTokenizerName] = dumped(json, -1);
    known.prefix = start;
    known.suffix.reset();
  }
  // Older releases of Transformers go by these two, and `add_bos_token` can only add `bos_token`.
  // That token stays what it is, because a chat template may write it.
  config.erase("add_eos_token");
  config.erase("add_bos_token");
  if (known.bos == start) config["add_bos_token"] = true;
  known.files[kTokenizerConfigName] = dumped(config, 2);
  return known;
}

}  // namespace kiln
