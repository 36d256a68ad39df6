#include "formats/gguf/vocabulary.h"

#include <algorithm>
#include <unordered_set>

#include "system/log.h"
#include "tokenizer/chat_template.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln::gguf {
namespace {

using Split = Pretokenizer::Split;
using Metaspace = Pretokenizer::Metaspace;

enum TokenType : uint8_t { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6 };

constexpr const char* kSpaceMark = "▁";
/// That of Mistral Nemo and its successors, which starts a word at each capital letter.
constexpr std::string_view kTekkenPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// That of gpt-oss, which differs in its contractions and its numbers.
constexpr std::string_view kO200kPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse_tokenizer(std::string_view reason) {
  reject("--to gguf: llama.cpp would split text otherwise than this tokenizer, which {}", reason);
}

struct Tokens {
  std::vector<std::string> names;
  std::vector<int32_t> types;
};

Normalizer::Replace space_marks() { return {Regex::literal(" "), kSpaceMark}; }

/// Whether it matters that a text is searched for this token only after the normalizer.
bool is_changed_by(const Normalizer& normalizer, const std::string& token) {
  if (normalizer != Normalizer{{space_marks()}}) return !normalizer.steps.empty();
  return token.find(' ') != std::string::npos || token.find(kSpaceMark) != std::string::npos;
}

void name_added_tokens(const EncodingRules& rules, Tokens& tokens) {
  for (const AddedTokens* added : {&rules.added, &rules.normalized_added}) {
    for (const AddedToken& token : added->all()) {
      if (token.lstrip || token.rstrip || token.single_word)
        refuse_tokenizer(
            fmt::format("has lstrip, rstrip or single_word on {}", excerpt(token.text)));
      if (added == &rules.normalized_added && !rules.bpe.byte_level &&
          is_changed_by(rules.normalizer, token.text))
        refuse_tokenizer(
            fmt::format("looks for {} after it has normalized the text", excerpt(token.text)));
      tokens.names[token.id] = token.text;
      tokens.types[token.id] = token.special ? kControl : kUserDefined;
    }
  }
}

/// The embedding may have rows that no token uses, and llama.cpp needs a name for each.
Tokens tokens_of(const Vocabulary& known, int64_t rows) {
  const Bpe& bpe = known.rules->bpe;
  const Regex space = Regex::literal(" ");
  Tokens tokens;
  for (int64_t id = 0; id < rows; ++id) {
    const std::string bytes = id < known.size ? known.token_bytes[id] : "";
    tokens.names.push_back(bpe.byte_level ? byte_level_name(bytes)
                                          : replaced(bytes, space, kSpaceMark));
    tokens.types.push_back(bytes.empty() ? kUnused : kNormal);
    if (bytes.empty()) tokens.names.back() = fmt::format("[PAD{}]", id);
  }
  name_added_tokens(*known.rules, tokens);
  for (std::size_t byte = 0; byte < bpe.byte_tokens.size() && !bpe.byte_level; ++byte) {
    const int32_t id = bpe.byte_tokens[byte];
    if (id == kNoToken) refuse_tokenizer("cannot fall back on every byte");
    tokens.names[id] = fmt::format("<0x{:02X}>", byte);
    tokens.types[id] = kByte;
  }
  std::unordered_set<std::string_view> seen;
  for (const std::string& name : tokens.names) {
    if (!seen.insert(name).second)
      refuse_tokenizer(fmt::format("has two tokens named {}", excerpt(name)));
  }
  return tokens;
}

/// llama.cpp has its patterns built in, and a file only names one.
std::string pretokenizer_name(const EncodingRules& rules) {
  const auto split_by = [](std::string_view pattern) {
    return Split{Regex::from_oniguruma(pattern, "kiln")};
  };
  const bool keeps_words = !rules.bpe.whole_words.empty();
  if (rules.pretokenizer == Pretokenizer{{split_by(kLlama3Pattern)}})
    return keeps_words ? "llama-bpe" : "dbrx";
  const bool is_o200k = rules.pretokenizer == Pretokenizer{{split_by(kO200kPattern)}};
  if (is_o200k || rules.pretokenizer == Pretokenizer{{split_by(kTekkenPattern)}}) {
    // llama.cpp always merges for o200k, whose tokens are all reached by their merges.
    if (!is_o200k && !keeps_words)
      refuse_tokenizer("has Mistral Nemo's pattern without ignore_merges");
    notice_once(
        "llama.cpp cuts words as this tokenizer does, except at combining marks and at capitals "
        "beyond ASCII");
    return is_o200k ? "gpt-4o" : "tekken";
  }
  if (keeps_words)
    refuse_tokenizer("has ignore_merges without Llama 3's or Mistral Nemo's pattern");
  if (rules.pretokenizer == Pretokenizer{{split_by(kQwenPattern)}}) return "qwen2";
  if (rules.pretokenizer == Pretokenizer{{split_by(kQwen35Pattern)}}) return "qwen35";
  if (rules.pretokenizer == Pretokenizer{{Split{Regex(R"(\p{N})")}, split_by(kGpt2Pattern)}})
    return "smollm";
  // With no merges, it does not matter where words end.
  if (rules.pretokenizer == Pretokenizer{{split_by(kGpt2Pattern)}} ||
      (rules.pretokenizer.steps.empty() && rules.bpe.merges.empty()))
    return "gpt-2";
  refuse_tokenizer(
      "has a pre-tokenizer unlike those of GPT-2, SmolLM, Llama 3, Qwen, Mistral Nemo and gpt-oss");
}

std::vector<std::string> merges_of(const EncodingRules& rules, const Tokens& tokens) {
  std::map<int32_t, std::string> by_rank;
  for (const auto& [pair, merge] : rules.bpe.merges)
    by_rank[merge.rank] =
        fmt::format("{} {}", tokens.names[pair >> 32U], tokens.names[static_cast<uint32_t>(pair)]);
  std::vector<std::string> merges;
  merges.reserve(by_rank.size());
  for (auto& [rank, merge] : by_rank) merges.push_back(std::move(merge));
  return merges;
}

void add_byte_level(const EncodingRules& rules, const Tokens& tokens, Metadata& metadata) {
  if (rules.normalizer == Normalizer{{Normalizer::UnicodeForm{true, false}}}) {
    notice_once(
        "llama.cpp does not normalize text to NFC as this tokenizer does, so give it text in that "
        "form");
  } else if (!rules.normalizer.steps.empty()) {
    refuse_tokenizer("has a normalizer");
  }
  if (rules.bpe.unknown != kNoToken) refuse_tokenizer("has a token for unknown bytes");
  metadata["tokenizer.ggml.model"] = "gpt2";
  metadata["tokenizer.ggml.pre"] = pretokenizer_name(rules);
  metadata["tokenizer.ggml.merges"] = merges_of(rules, tokens);
}

/// llama.cpp puts a space either before every stretch of text between special tokens, or before
/// none.
bool adds_spaces(const EncodingRules& rules, bool has_template) {
  const Normalizer::Replace marks = space_marks();
  // Gemma's splits at spaces, of which its normalizer has left none.
  const Pretokenizer at_spaces{{Split{Regex::literal(" "), Split::Behavior::kMergedWithPrevious}}};
  if (rules.pretokenizer.steps.empty() || rules.pretokenizer == at_spaces) {
    if (rules.normalizer == Normalizer{{Normalizer::Prepend{kSpaceMark}, marks}}) return true;
    if (rules.normalizer == Normalizer{{marks}}) return false;
  }
  const auto is_metaspace = [&](Metaspace::Prepend prepend) {
    return rules.normalizer.steps.empty() &&
           rules.pretokenizer == Pretokenizer{{Metaspace{kSpaceMark, prepend}}};
  };
  if (is_metaspace(Metaspace::Prepend::kNever)) return false;
  if (!is_metaspace(Metaspace::Prepend::kFirst))
    refuse_tokenizer("marks spaces unlike Llama 2's and Mistral's");
  // This one puts a space only at the very start, where a chat has a special token.
  notice_once(has_template ? "llama.cpp gets chats right with this tokenizer, but a plain prompt "
                             "must start with a space there"
                           : "llama.cpp gets plain prompts right with this tokenizer, unless they "
                             "start with a space or hold special tokens");
  return !has_template;
}

/// llama.cpp's tokenizer for Gemma 4 follows a list of merges. It adds no space, and merges nothing
/// across the start or the end of a run of newlines. Returns false if that would change a result.
bool add_gemma4(const EncodingRules& rules, const Tokens& tokens, Metadata& metadata) {
  const auto has_newline_and_more = [](const std::string& name) {
    return name.find('\n') != std::string::npos &&
           name.find_first_not_of('\n') != std::string::npos;
  };
  if (!rules.bpe.whole_words.empty() || rules.normalizer.steps.size() != 1 ||
      adds_spaces(rules, false) || std::ranges::any_of(tokens.names, has_newline_and_more))
    return false;
  metadata["tokenizer.ggml.model"] = "gemma4";
  metadata["tokenizer.ggml.merges"] = merges_of(rules, tokens);
  metadata["tokenizer.ggml.add_space_prefix"] = false;
  return true;
}

/// llama.cpp has no list of merges here. It joins any two neighbours that spell a token, the
/// highest score first. That is the same if the merges never leave such neighbours apart.
void add_sentencepiece(const Tokenizer& tokenizer, const Tokens& tokens, Metadata& metadata) {
  const EncodingRules& rules = *tokenizer.vocabulary().rules;
  if (!rules.bpe.whole_words.empty()) refuse_tokenizer("has ignore_merges");
  const std::unordered_set<std::string> names(tokens.names.begin(), tokens.names.end());
  WordEncoder words(rules.bpe);
  for (std::size_t id = 0; id < tokens.names.size(); ++id) {
    std::vector<int32_t> parts;
    if (tokens.types[id] == kNormal) words.encode(tokens.names[id], parts);
    for (std::size_t i = 1; i < parts.size(); ++i) {
      const std::string joined = tokens.names[parts[i - 1]] + tokens.names[parts[i]];
      if (names.contains(joined))
        refuse_tokenizer(fmt::format("has no merge for the token {}", excerpt(joined)));
    }
  }
  std::vector<float> scores(tokens.names.size(), -1e9F);
  for (const auto& [pair, merge] : rules.bpe.merges)
    scores[merge.token] = std::max(scores[merge.token], -static_cast<float>(merge.rank));
  metadata["tokenizer.ggml.model"] = "llama";
  metadata["tokenizer.ggml.pre"] = "default";
  metadata["tokenizer.ggml.scores"] = scores;
  metadata["tokenizer.ggml.add_space_prefix"] =
      adds_spaces(rules, !tokenizer.chat_templates().empty());
}

/// llama.cpp puts the start token before chats too, unless the template has written it.
void add_start_token(const Tokenizer& tokenizer, Metadata& metadata) {
  int32_t prefix = tokenizer.vocabulary().prefix.value_or(kNoToken);
  if (prefix != kNoToken && !tokenizer.chat_templates().empty() &&
      ChatTemplate(tokenizer).prompt({{"user", "Hello"}}).at(0) != prefix) {
    notice_once(
        "the chat template writes no start token, so llama.cpp will put none before plain prompts "
        "either");
    prefix = kNoToken;
  }
  metadata["tokenizer.ggml.add_bos_token"] = prefix != kNoToken;
  metadata["tokenizer.ggml.bos_token_id"] = static_cast<uint32_t>(
      prefix != kNoToken ? prefix : tokenizer.bos_token().value_or(tokenizer.document_start()));
}

void add_stop_tokens(const Tokenizer& tokenizer, Metadata& metadata) {
  const std::vector<int32_t> all = tokenizer.chat_templates().empty()
                                       ? tokenizer.stop_tokens()
                                       : ChatTemplate(tokenizer).stop_tokens();
  metadata["tokenizer.ggml.eos_token_ids"] =
      all;  // Ollama reads this list, and llama.cpp the three below.
  metadata["tokenizer.ggml.eos_token_id"] = static_cast<uint32_t>(tokenizer.end_of_text());
  metadata["tokenizer.ggml.add_eos_token"] = tokenizer.vocabulary().suffix.has_value();
  if (tokenizer.vocabulary().suffix.value_or(tokenizer.end_of_text()) != tokenizer.end_of_text())
    refuse_tokenizer("puts another token than end-of-text after each text");
  std::vector<int32_t> others = all;
  std::erase(others, tokenizer.end_of_text());
  constexpr std::array kKeys{"tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"};
  if (others.size() > kKeys.size())
    reject(
        "--to gguf: the model has {} stop tokens, and llama.cpp takes three; shorten eos_token_id "
        "in generation_config.json",
        all.size());
  for (std::size_t i = 0; i < others.size(); ++i)
    metadata[kKeys.at(i)] = static_cast<uint32_t>(others[i]);
}

void add_chat_templates(const Tokenizer& tokenizer, Metadata& metadata) {
  std::vector<std::string> further;
  for (const auto& [name, source] : tokenizer.chat_templates()) {
    if (name != "default") further.push_back(name);
    metadata[name == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + name] =
        source;
  }
  if (!further.empty()) metadata["tokenizer.chat_templates"] = further;
}

}  // namespace

Metadata metadata_of(const Tokenizer& tokenizer, const Config& model) {
  const int64_t rows = model.vocab;
  if (!tokenizer.can_encode())
    reject("--to gguf needs the model's tokenizer.json; give --tokenizer");
  if (tokenizer.vocab() > rows)
    reject("--to gguf: the tokenizer has {} tokens, and the model only {}", tokenizer.vocab(),
           rows);
  const EncodingRules& rules = *tokenizer.vocabulary().rules;
  const Tokens tokens = tokens_of(tokenizer.vocabulary(), rows);
  Metadata metadata{{"tokenizer.ggml.tokens", tokens.names},
                    {"tokenizer.ggml.token_type", tokens.types}};
  if (rules.bpe.byte_level) {
    add_byte_level(rules, tokens, metadata);
  } else if (!model.family->gguf.has_gemma4_tokenizer || !add_gemma4(rules, tokens, metadata)) {
    add_sentencepiece(tokenizer, tokens, metadata);
  }
  add_start_token(tokenizer, metadata);
  add_stop_tokens(tokenizer, metadata);
  add_chat_templates(tokenizer, metadata);
  if (const std::optional<int32_t> pad = tokenizer.pad_token())
    metadata["tokenizer.ggml.padding_token_id"] = static_cast<uint32_t>(*pad);
  return metadata;
}

}  // namespace kiln::gguf
