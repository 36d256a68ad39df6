#include "tokenizer/hf_tokenizer.h"

#include <algorithm>
#include <charconv>

#include "system/log.h"

namespace kiln {
namespace {

using Split = Pretokenizer::Split;
using Metaspace = Pretokenizer::Metaspace;

constexpr unsigned kByteValues = 256;

/// Byte-level files spell each byte as a visible character: itself in Latin-1 if that is visible,
/// or else the next unused code point from 256 on.
constexpr auto kByteCharacters = [] {
  std::array<char32_t, kByteValues> characters{};
  char32_t spare = kByteValues;
  for (char32_t byte = 0; byte < kByteValues; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    characters[byte] = visible ? byte : spare++;
  }
  return characters;
}();

/// Nothing if one of the characters stands for no byte.
std::optional<std::string> bytes_named(std::string_view name) {
  static constexpr auto kBytes = [] {
    std::array<int, 2 * kByteValues> bytes{};
    bytes.fill(-1);
    for (unsigned byte = 0; byte < kByteValues; ++byte)
      bytes[kByteCharacters[byte]] = static_cast<int>(byte);
    return bytes;
  }();
  std::string bytes;
  while (!name.empty()) {
    const Character character = first_character(name);
    if (character.code >= kBytes.size() || kBytes[character.code] < 0) return std::nullopt;
    bytes += static_cast<char>(kBytes[character.code]);
    name.remove_prefix(character.length);
  }
  return bytes;
}

/// The byte that a name such as <0xC3> stands for.
std::optional<char> fallback_byte(std::string_view name) {
  uint8_t byte = 0;
  if (name.size() != 6 || !name.starts_with("<0x") || !name.ends_with('>') ||
      std::from_chars(&name[3], &name[5], byte, 16).ptr != &name[5])
    return std::nullopt;
  return static_cast<char>(byte);
}

/// A field that is missing or null has its default.
template <class T>
T field_or(const ParsedJson& object, const char* field, const T& otherwise) {
  const auto found = object.find(field);
  return found == object.end() || found->is_null() ? otherwise : found->get<T>();
}

std::string text_field(const ParsedJson& object, const char* field, const char* otherwise = "") {
  return field_or<std::string>(object, field, otherwise);
}

class Parser {
 public:
  Parser(const ParsedJson& json, const std::string& source) : json_(json), source_(source) {}

  HfTokenizer parse() && {
    const ParsedJson& model = json_.at("model");
    expect(model, "model.", "type", "BPE");
    expect(model, "model.", "dropout", 0);
    expect(model, "model.", "continuing_subword_prefix", "");
    expect(model, "model.", "end_of_word_suffix", "");
    for (const char* field : {"truncation", "padding"}) {
      if (!field_or(json_, field, ParsedJson()).is_null())
        notice_once(fmt::format("{}: its {} is left off, as in Transformers", source_, field));
    }
    for (const ParsedJson* step : steps_of("normalizer", "normalizers")) add_normalizer(*step);
    bpe_.byte_level = false;
    for (const ParsedJson* step : steps_of("pre_tokenizer", "pretokenizers"))
      add_pretokenizer(*step);
    read_decoder();
    const ParsedJson added = field_or(json_, "added_tokens", ParsedJson::array());
    read_vocab(model.at("vocab"), added.size());
    read_first_symbols(model);
    read_merges(model);
    for (const ParsedJson& token : added) add_added(token);
    for (const ParsedJson* step : steps_of("post_processor", "processors")) add_processor(*step);
    known_.rules = rules_;
    return std::move(result_);
  }

 private:
  /// A field that is missing or null asks for nothing.
  void expect(const ParsedJson& object, std::string_view place, const char* field,
              const ParsedJson& only) const {
    const auto found = object.find(field);
    if (found == object.end() || found->is_null() || *found == only) return;
    refuse(fmt::format("{}{}", place, field), *found, excerpt(only));
  }

  [[noreturn]] void refuse(std::string_view field, const ParsedJson& found,
                           std::string_view known) const {
    reject("{}: {} is {}, and kiln reads only {}", source_, field, excerpt(found), known);
  }

  /// The index of the field's value among `names`.
  [[nodiscard]] std::size_t one_of(const ParsedJson& value, std::string_view field,
                                   const std::vector<std::string>& names) const {
    const auto found = std::find(names.begin(), names.end(), value.get<std::string>());
    if (found == names.end()) refuse(field, value, excerpt(names));
    return found - names.begin();
  }

  /// A stage's steps in order, with each Sequence, whose steps are in `list`, opened.
  [[nodiscard]] std::vector<const ParsedJson*> steps_of(const char* stage, const char* list) const {
    constexpr std::size_t kMostSteps = 64;
    std::vector<const ParsedJson*> steps;
    std::vector<const ParsedJson*> waiting;
    if (json_.contains(stage) && !json_.at(stage).is_null()) waiting.push_back(&json_.at(stage));
    while (!waiting.empty()) {
      const ParsedJson* step = waiting.back();
      waiting.pop_back();
      if (step->at("type") != "Sequence") {
        steps.push_back(step);
        continue;
      }
      const auto& inner = step->at(list).get_ref<const ParsedJson::array_t&>();
      for (std::size_t i = inner.size(); i > 0; --i) waiting.push_back(&inner[i - 1]);
    }
    if (steps.size() > kMostSteps) reject("{}: {} has over {} steps", source_, stage, kMostSteps);
    return steps;
  }

  [[nodiscard]] Regex pattern_of(const ParsedJson& step, std::string_view stage) const {
    const ParsedJson& pattern = step.at("pattern");
    if (pattern.contains("String")) return Regex::literal(text_field(pattern, "String"));
    return Regex::from_oniguruma(pattern.at("Regex").get<std::string>(),
                                 fmt::format("{}, {}", source_, stage));
  }

  void add_normalizer(const ParsedJson& step) {
    std::vector<Normalizer::Step>& steps = rules_->normalizer.steps;
    const std::string type = text_field(step, "type");
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      steps.emplace_back(Normalizer::UnicodeForm{type.ends_with('C'), type[2] == 'K'});
    } else if (type == "Prepend") {
      steps.emplace_back(Normalizer::Prepend{step.at("prepend").get<std::string>()});
    } else if (type == "Replace") {
      steps.emplace_back(Normalizer::Replace{pattern_of(step, "normalizer"),
                                             step.at("content").get<std::string>()});
    } else {
      refuse("normalizer.type", type, "NFC, NFD, NFKC, NFKD, Prepend and Replace");
    }
  }

  [[nodiscard]] Metaspace metaspace_of(const ParsedJson& step) const {
    const ParsedJson& replacement = step.at("replacement");
    const auto text = replacement.get<std::string>();
    if (text.empty() || last_character(text) != text)
      refuse("Metaspace's replacement", replacement, "one character");
    const char* usual = field_or(step, "add_prefix_space", true) ? "always" : "never";
    return {text, static_cast<Metaspace::Prepend>(one_of(text_field(step, "prepend_scheme", usual),
                                                         "Metaspace's prepend_scheme",
                                                         {"never", "first", "always"}))};
  }

  void add_pretokenizer(const ParsedJson& step) {
    std::vector<Pretokenizer::Step>& steps = rules_->pretokenizer.steps;
    const std::string type = text_field(step, "type");
    if (bpe_.byte_level)
      reject("{}: pre_tokenizer has {} after ByteLevel, which must come last", source_, type);
    if (type == "ByteLevel") {
      bpe_.byte_level = true;
      if (field_or(step, "add_prefix_space", false))
        steps.emplace_back(Metaspace{" ", Metaspace::Prepend::kAlways});
      // Words matter only to merges.
      const ParsedJson& model = json_.at("model");
      const bool joins = !model.at("merges").empty() || field_or(model, "ignore_merges", false) ||
                         field_or(model, "fuse_unk", false);
      if (joins && field_or(step, "use_regex", true))
        steps.emplace_back(Split{Regex::from_oniguruma(kGpt2Pattern, source_)});
    } else if (type == "Split") {
      const std::size_t behavior =
          one_of(step.at("behavior"), "pre_tokenizer.behavior",
                 {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"});
      steps.emplace_back(Split{pattern_of(step, "pre_tokenizer"),
                               static_cast<Split::Behavior>(behavior),
                               field_or(step, "invert", false)});
    } else if (type == "Digits") {
      steps.emplace_back(Split{Regex(R"(\p{N})"), field_or(step, "individual_digits", false)
                                                      ? Split::Behavior::kIsolated
                                                      : Split::Behavior::kContiguous});
    } else if (type == "Metaspace") {
      const Metaspace metaspace = metaspace_of(step);
      steps.emplace_back(metaspace);
      if (field_or(step, "split", true)) {
        steps.emplace_back(
            Split{Regex::literal(metaspace.replacement), Split::Behavior::kMergedWithNext});
      }
    } else {
      refuse("pre_tokenizer.type", type, "ByteLevel, Split, Digits and Metaspace");
    }
  }

  /// The steps must come in the order in which each token can be decoded alone.
  void read_decoder() {
    const std::vector<const ParsedJson*> steps = steps_of("decoder", "decoders");
    // With no decoder, the tokens' names are read as the pre-tokenizer wrote them.
    decodes_byte_level_ = steps.empty() && bpe_.byte_level;
    if (steps.empty() && !bpe_.byte_level) {
      replacements_.push_back({Regex::literal("▁"), " "});
      decodes_fallback_ = field_or(json_.at("model"), "byte_fallback", false);
    }
    bool fused = false;
    for (const ParsedJson* step : steps) {
      const std::string type = text_field(*step, "type");
      const bool has_names = !fused && !decodes_fallback_;
      if (type == "ByteLevel" && has_names) {
        decodes_byte_level_ = fused = true;
      } else if (type == "Replace" && has_names) {
        replacements_.push_back({pattern_of(*step, "decoder"), text_field(*step, "content")});
      } else if (type == "Metaspace" && has_names) {
        const Metaspace metaspace = metaspace_of(*step);
        replacements_.push_back({Regex::literal(metaspace.replacement), " "});
        known_.strips_first_token_only = metaspace.prepend != Metaspace::Prepend::kNever;
        known_.stripped_spaces = known_.strips_first_token_only ? INT32_MAX : 0;
      } else if (type == "ByteFallback" && has_names) {
        decodes_fallback_ = true;
      } else if (type == "Fuse") {
        fused = true;
      } else if (type == "Strip" && fused && known_.stripped_spaces == 0) {
        expect(*step, "decoder.", "content", " ");
        expect(*step, "decoder.", "stop", 0);
        known_.stripped_spaces =
            whole_number(step->at("start"), 0, INT32_MAX, source_, "decoder.start");
      } else {
        refuse("decoder.type", type,
               "Replace or Metaspace, ByteLevel or ByteFallback, Fuse and Strip, in that order");
      }
    }
  }

  /// An added token of a byte-level file is written as plain text.
  [[nodiscard]] std::string decoded(std::string name, bool is_added) const {
    for (const Normalizer::Replace& step : replacements_)
      name = replaced(name, step.pattern, step.content);
    if (decodes_byte_level_ && !is_added) return bytes_named(name).value_or(name);
    const std::optional<char> byte = decodes_fallback_ ? fallback_byte(name) : std::nullopt;
    return byte ? std::string(1, *byte) : name;
  }

  int32_t add_token(const std::string& name, const ParsedJson& id, std::string bytes) {
    const int64_t token = whole_number(id, 0, highest_id_, source_, "a token's id");
    known_.size = std::max(known_.size, token + 1);
    known_.token_bytes.resize(known_.size);
    known_.special.resize(known_.size);
    result_.added.resize(known_.size);
    std::string& slot = known_.token_bytes[token];
    if (!slot.empty() && slot != bytes) reject("{}: two tokens have the id {}", source_, token);
    slot = std::move(bytes);
    return result_.ids[name] = static_cast<int32_t>(token);
  }

  [[nodiscard]] int32_t find_id(const std::string& name) const {
    const auto found = result_.ids.find(name);
    return found == result_.ids.end() ? kNoToken : found->second;
  }

  [[nodiscard]] int32_t id_of(const std::string& name) const {
    const int32_t id = find_id(name);
    if (id == kNoToken) reject("{}: the vocabulary lacks the token {}", source_, excerpt(name));
    return id;
  }

  void read_vocab(const ParsedJson& vocab, std::size_t added) {
    if (!vocab.is_object())
      reject("{}: model.vocab is {}, expected an object", source_, vocab.type_name());
    // Ids may leave gaps, but not so many that a small file takes much memory.
    highest_id_ = 2 * static_cast<int64_t>(vocab.size() + added);
    next_id_ = static_cast<int64_t>(vocab.size());
    result_.ids.reserve(vocab.size() + added);
    const bool ignore_merges = field_or(json_.at("model"), "ignore_merges", false);
    for (const auto& [name, id] : vocab.get_ref<const ParsedJson::object_t&>()) {
      const int32_t token = add_token(name, id, decoded(name, false));
      if (!bpe_.byte_level && !name.empty() && last_character(name) == name)
        bpe_.character_tokens[first_character(name).code] = token;
      if (!ignore_merges) continue;
      if (const auto word = bpe_.byte_level ? bytes_named(name) : name)
        bpe_.whole_words[*word] = token;
    }
  }

  void read_first_symbols(const ParsedJson& model) {
    const bool fallback = field_or(model, "byte_fallback", false);
    for (unsigned byte = 0; byte < kByteValues; ++byte) {
      const std::string name =
          bpe_.byte_level ? utf8_of(kByteCharacters[byte]) : fmt::format("<0x{:02X}>", byte);
      bpe_.byte_tokens[byte] = bpe_.byte_level || fallback ? find_id(name) : kNoToken;
    }
    if (has_all_bytes()) return;
    if (bpe_.byte_level) expect(model, "model.", "byte_fallback", false);
    if (const std::string name = text_field(model, "unk_token"); !name.empty()) {
      bpe_.unknown = id_of(name);
      bpe_.fuse_unknown = field_or(model, "fuse_unk", false);
    }
  }

  [[nodiscard]] bool has_all_bytes() const {
    return std::count(bpe_.byte_tokens.begin(), bpe_.byte_tokens.end(), kNoToken) == 0;
  }

  /// Older files write "a b", and newer ones ["a", "b"].
  [[nodiscard]] std::pair<std::string, std::string> parts_of(const ParsedJson& merge,
                                                             int32_t rank) const {
    if (!merge.is_string()) return {merge.at(0).get<std::string>(), merge.at(1).get<std::string>()};
    const auto& text = merge.get_ref<const std::string&>();
    const std::size_t space = text.find(' ');
    if (space == std::string::npos)
      reject("{}: merge {} is {}, expected two tokens", source_, rank + 1, excerpt(merge));
    return {text.substr(0, space), text.substr(space + 1)};
  }

  void read_merges(const ParsedJson& model) {
    // Merges are not all that joins bytes if some can be left out or unknown, or words stay whole.
    if (has_all_bytes() && bpe_.whole_words.empty()) bpe_.never_joined.set();
    bpe_.merges.reserve(model.at("merges").size());
    int32_t rank = 0;
    for (const ParsedJson& merge : model.at("merges")) {
      const auto [left, right] = parts_of(merge, rank);
      bpe_.merges[Bpe::pair_of(id_of(left), id_of(right))] = {rank, id_of(left + right)};
      ++rank;
      const std::string first = bpe_.byte_level ? bytes_named(left).value_or("") : left;
      const std::string second = bpe_.byte_level ? bytes_named(right).value_or("") : right;
      if (!bpe_.byte_level && (fallback_byte(left) || fallback_byte(right))) {
        bpe_.never_joined.reset();
      } else if (!first.empty() && !second.empty()) {
        bpe_.never_joined.reset(Bpe::byte_pair(first.back(), second.front()));
      }
    }
  }

  void add_added(const ParsedJson& entry) {
    const auto name = entry.at("content").get<std::string>();
    const bool special = field_or(entry, "special", false);
    const bool normalized = field_or(entry, "normalized", !special);
    const std::string text = normalized ? rules_->normalizer.apply(name, false) : name;
    if (text.empty()) return;
    const int64_t id = whole_number(entry.at("id"), 0, highest_id_, source_, "added_tokens[].id");
    const int32_t in_vocab = find_id(name);
    if (const int64_t usual = in_vocab == kNoToken ? next_id_++ : in_vocab; id != usual) {
      notice_once(fmt::format(
          "{}: kiln keeps the ids of its added tokens, which Hugging Face's tokenizers renumber",
          source_));
    }
    const int32_t token = id == in_vocab ? in_vocab : add_token(name, id, decoded(text, true));
    if (!bpe_.byte_level) known_.token_bytes[token] = decoded(text, true);
    known_.special[token] = special;
    result_.added[token] = true;
    (normalized ? rules_->normalized_added : rules_->added)
        .add({text, token, special, field_or(entry, "single_word", false),
              field_or(entry, "lstrip", false), field_or(entry, "rstrip", false)});
  }

  void put_around(std::optional<int32_t>& place, const ParsedJson& id) {
    if (place) reject("{}: post_processor adds several tokens at one end; kiln reads one", source_);
    place = whole_number(id, 0, known_.size - 1, source_, "an id in post_processor");
  }

  void add_processor(const ParsedJson& step) {
    const std::string type = text_field(step, "type");
    if (type == "RobertaProcessing" || type == "BertProcessing") {
      put_around(known_.prefix, step.at("cls").at(1));
      put_around(known_.suffix, step.at("sep").at(1));
    } else if (type == "TemplateProcessing") {
      int texts = 0;
      for (const ParsedJson& piece : step.at("single")) {
        if (piece.contains("Sequence")) {
          ++texts;
          continue;
        }
        const std::string name = text_field(piece.at("SpecialToken"), "id");
        for (const ParsedJson& id : step.at("special_tokens").at(name).at("ids"))
          put_around(texts == 0 ? known_.prefix : known_.suffix, id);
      }
      if (texts != 1) refuse("post_processor.single", step.at("single"), "one with the text once");
    } else if (type != "ByteLevel") {  // That one only moves offsets.
      refuse("post_processor.type", type,
             "TemplateProcessing, ByteLevel, RobertaProcessing and BertProcessing");
    }
  }

  const ParsedJson& json_;
  const std::string& source_;
  HfTokenizer result_;
  Vocabulary& known_ = result_.known;
  std::shared_ptr<EncodingRules> rules_ = std::make_shared<EncodingRules>();
  Bpe& bpe_ = rules_->bpe;
  int64_t highest_id_ = 0;
  int64_t next_id_ = 0;  ///< What Hugging Face's tokenizers would give the next added token.
  std::vector<Normalizer::Replace> replacements_;  ///< The decoder's.
  bool decodes_byte_level_ = false;
  bool decodes_fallback_ = false;
};

}  // namespace

HfTokenizer parse_hf_tokenizer(const ParsedJson& json, const std::string& source) {
  return Parser(json, source).parse();
}

std::string byte_level_name(std::string_view bytes) {
  std::string name;
  for (const char byte : bytes) name += utf8_of(kByteCharacters[static_cast<uint8_t>(byte)]);
  return name;
}

ParsedJson byte_level_json(ParsedJson vocab, ParsedJson merges) {
  const ParsedJson byte_level{{"type", "ByteLevel"},
                              {"add_prefix_space", false},
                              {"trim_offsets", true},
                              {"use_regex", true}};
  return {{"version", "1.0"},
          {"added_tokens", ParsedJson::array()},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", std::move(vocab)}, {"merges", std::move(merges)}}}};
}

ParsedJson added_token_json(const std::string& content, int64_t id, bool special) {
  return {{"id", id},        {"content", content},     {"single_word", false}, {"lstrip", false},
          {"rstrip", false}, {"normalized", !special}, {"special", special}};
}

std::string bytes_tokenizer_json() {
  ParsedJson vocab{{kEndOfText, kByteValues}};
  for (unsigned byte = 0; byte < kByteValues; ++byte) vocab[utf8_of(kByteCharacters[byte])] = byte;
  ParsedJson json = byte_level_json(std::move(vocab), ParsedJson::array());
  json["added_tokens"].push_back(added_token_json(kEndOfText, kByteValues, true));
  return json.dump() + "\n";
}

}  // namespace kiln
