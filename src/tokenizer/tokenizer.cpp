#include "tokenizer/tokenizer.h"

#include <algorithm>

#include "core/check.h"
#include "core/gpt2_vocab.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr int32_t kLlmcMagic = 20240328;
constexpr const char* kLlmcName = "gpt2_tokenizer.bin";
constexpr int32_t kByteValues = 256;

Vocabulary read_llmc_file(const MappedFile& file) {
  const LlmcHeader header =
      LlmcHeader::read(file, kLlmcMagic, "a tokenizer.json or an llm.c tokenizer");
  if (header.version() != 1 && header.version() != 2) {
    reject("{} is a tokenizer of version {}; expected 1 or 2", file.name(), header.version());
  }
  Vocabulary known{header.words[2],
                   header.version() == 2 ? header.words[3] : int32_t{kGpt2Vocab - 1}};
  if (known.end_of_text < 0 || known.end_of_text >= known.size) {
    reject("{}: end-of-text is {}, outside its {} tokens", file.name(), known.end_of_text,
           known.size);
  }
  std::string_view rest = file.text().substr(LlmcHeader::kBytes);
  for (int64_t id = 0; id < known.size; ++id) {
    const std::size_t length = rest.empty() ? 0 : static_cast<unsigned char>(rest[0]);
    if (length == 0 || length >= rest.size()) {
      reject("{} is cut short or damaged: expected {} tokens, found {}", file.name(), known.size,
             id);
    }
    known.token_bytes.emplace_back(rest.substr(1, length));
    rest.remove_prefix(length + 1);
  }
  return known;
}

std::string llmc_file(const Vocabulary& known) {
  const LlmcHeader header{{kLlmcMagic, 2, static_cast<int32_t>(known.size), known.end_of_text}};
  std::string bytes(header.bytes());
  for (const std::string& spelling : known.token_bytes)
    bytes += static_cast<char>(spelling.size()) + spelling;
  return bytes;
}

Vocabulary read_file(const Path& path) {
  const MappedFile file(path);
  if (path.filename() == kTokenizerName || path.filename() == kVocabName ||
      path.extension() == ".model")
    return read_hf_folder(path);
  const bool json = path.extension() == ".json" || file.text().starts_with('{');
  return json ? read_hf_json(std::string(file.text()), file.name()) : read_llmc_file(file);
}

/// Whether a token is matched before or after normalizing is left out: GPT-2's files disagree on
/// it, and it only matters with a normalizer, which then shows in the token's text.
std::vector<AddedToken> all_added(const EncodingRules& rules) {
  std::vector<AddedToken> all = rules.added.all();
  all.insert(all.end(), rules.normalized_added.all().begin(), rules.normalized_added.all().end());
  std::sort(all.begin(), all.end(),
            [](const AddedToken& a, const AddedToken& b) { return a.id < b.id; });
  return all;
}

}  // namespace

Tokenizer::Tokenizer(Vocabulary known) : known_(std::make_shared<Vocabulary>(std::move(known))) {}

Tokenizer::Tokenizer(int64_t vocab)
    : Tokenizer(Vocabulary{vocab, static_cast<int32_t>(vocab - 1)}) {}

Tokenizer Tokenizer::bytes() { return Tokenizer(read_hf_json(bytes_tokenizer_json(), "bytes")); }

Tokenizer Tokenizer::read(const Path& path) {
  if (!fs::is_directory(path)) return Tokenizer(read_file(path));
  const std::optional<Tokenizer> saved = saved_in(path);
  if (!saved)
    reject("{} has no {}, {}, {} or {}", path.string(), kTokenizerName, kVocabName,
           kSentencePieceName, kLlmcName);
  return *saved;
}

std::optional<Tokenizer> Tokenizer::saved_in(const Path& folder) {
  for (const char* name : {kTokenizerName, kVocabName, kSentencePieceName, kLlmcName}) {
    if (fs::exists(folder / name)) return Tokenizer(read_file(folder / name));
  }
  return std::nullopt;
}

bool Tokenizer::is_bytes() const {
  if (vocab() != kByteValues + 1 || !can_encode() || document_start() != kByteValues) return false;
  static const Tokenizer plain = bytes();
  return end_of_text() == kByteValues && known_->rules->bpe == plain.known_->rules->bpe &&
         known_->rules->normalizer.steps.empty() && known_->rules->pretokenizer.steps.empty();
}

bool Tokenizer::gives_same_ids(const Tokenizer& other) const {
  if (vocab() != other.vocab()) return false;
  if (!has_token_bytes() || !other.has_token_bytes()) return true;
  if (known_->token_bytes != other.known_->token_bytes) return false;
  if (!can_encode() || !other.can_encode()) return true;
  const EncodingRules& mine = *known_->rules;
  const EncodingRules& theirs = *other.known_->rules;
  return mine.normalizer == theirs.normalizer && mine.pretokenizer == theirs.pretokenizer &&
         mine.bpe == theirs.bpe && all_added(mine) == all_added(theirs);
}

std::optional<int32_t> Tokenizer::document_end() const {
  return document_start() == end_of_text() ? std::nullopt : std::optional(end_of_text());
}

Tokenizer Tokenizer::for_trained_model() const {
  return can_encode() && chat_templates().empty() ? Tokenizer(with_start_token_added(*known_))
                                                  : *this;
}

BpeEncoder Tokenizer::encoder(bool special_tokens, const std::string& source) const {
  if (!can_encode()) {
    reject(
        "{} is text, and the tokenizer has no rules to encode it by; give --tokenizer gpt2, bytes "
        "or a tokenizer.json",
        source);
  }
  return {*known_->rules, special_tokens};
}

std::vector<int32_t> Tokenizer::encode_prompt(std::string_view text, bool special_tokens) const {
  std::vector<int32_t> tokens;
  if (!text.empty()) encoder(special_tokens, "the prompt").encode(text, tokens);
  return as_prompt(std::move(tokens));
}

std::vector<int32_t> Tokenizer::as_prompt(std::vector<int32_t> tokens) const {
  if (tokens.empty()) return {document_start()};
  if (const std::optional<int32_t> prefix = known_->prefix; prefix && tokens[0] != *prefix)
    tokens.insert(tokens.begin(), *prefix);
  if (const std::optional<int32_t> suffix = known_->suffix) tokens.push_back(*suffix);
  return tokens;
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  std::string text;
  for (const int32_t token : tokens) {
    text += token >= 0 && token < std::ssize(known_->token_bytes) ? known_->token_bytes[token]
                                                                  : fmt::format("{} ", token);
  }
  return text;
}

void Tokenizer::save(const Path& folder) const {
  for (const auto& [name, text] : known_->files) write_file(folder / name, text);
  if (!can_encode() && has_token_bytes()) write_file(folder / kLlmcName, llmc_file(*known_));
}

TextDecoder::TextDecoder(Tokenizer tokenizer, bool skip_special_tokens)
    : tokenizer_(std::move(tokenizer)),
      skip_special_tokens_(skip_special_tokens),
      spaces_to_strip_(tokenizer_.known_->stripped_spaces) {}

std::string TextDecoder::push(std::span<const int32_t> tokens) {
  if (!tokenizer_.has_token_bytes()) return tokenizer_.decode(tokens);
  const Vocabulary& known = *tokenizer_.known_;
  std::string text;
  for (const int32_t token : tokens) {
    if (token < 0 || token >= known.size) continue;
    if (skip_special_tokens_ && tokenizer_.can_encode() && known.special[token]) continue;
    std::string_view bytes = known.token_bytes[token];
    for (; spaces_to_strip_ > 0 && bytes.starts_with(' '); --spaces_to_strip_)
      bytes.remove_prefix(1);
    if (!bytes.empty() || known.strips_first_token_only) spaces_to_strip_ = 0;
    text += bytes;
  }
  return stream_.push(text);
}

}  // namespace kiln
