#include "tokenizer/tokenizer.h"

#include <algorithm>

#include "model/config.h"
#include "system/json.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr int32_t kLlmcMagic = 20240328;
constexpr std::string_view kLlmcName = "gpt2_tokenizer.bin";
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
  if (path.filename() == kVocabName) {
    return parse_hf_tokenizer(
        joined_tokenizer_json(file, MappedFile(path.parent_path() / kMergesName)),
        file.name() + " with merges.txt");
  }
  const bool json = path.extension() == ".json" || file.text().starts_with('{');
  return json ? parse_hf_tokenizer(std::string(file.text()), file.name()) : read_llmc_file(file);
}

}  // namespace

Tokenizer::Tokenizer(Vocabulary known) : known_(std::make_shared<Vocabulary>(std::move(known))) {}

Tokenizer::Tokenizer(int64_t vocab)
    : Tokenizer(Vocabulary{vocab, static_cast<int32_t>(vocab - 1)}) {}

Tokenizer Tokenizer::bytes() {
  return Tokenizer(parse_hf_tokenizer(bytes_tokenizer_json(), "bytes"));
}

Tokenizer Tokenizer::read(const Path& path) {
  if (!fs::is_directory(path)) return Tokenizer(read_file(path));
  const std::optional<Tokenizer> saved = saved_in(path);
  if (!saved)
    reject("{} has no {}, {} or {}", path.string(), kTokenizerName, kVocabName, kLlmcName);
  return *saved;
}

std::optional<Tokenizer> Tokenizer::saved_in(const Path& folder) {
  for (const std::string_view name : {kTokenizerName, kVocabName, kLlmcName}) {
    if (fs::exists(folder / name)) return Tokenizer(read_file(folder / name));
  }
  return std::nullopt;
}

bool Tokenizer::is_bytes() const {
  const std::optional<Bpe>& bpe = known_->bpe;
  return bpe && vocab() == kByteValues + 1 && end_of_text() == kByteValues && bpe->merges.empty() &&
         std::is_sorted(bpe->byte_tokens.begin(), bpe->byte_tokens.end());
}

BpeEncoder Tokenizer::encoder(bool special_tokens, const std::string& source) const {
  const std::optional<Bpe>& bpe = known_->bpe;
  if (!bpe) {
    reject(
        "{} is text, and the tokenizer has no rules to encode it by; give --tokenizer gpt2, bytes "
        "or a tokenizer.json",
        source);
  }
  return {*bpe, special_tokens};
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
  if (can_encode()) {
    const std::string& boundary = known_->token_bytes.at(end_of_text());
    write_file(folder / kTokenizerName, known_->json);
    write_file(folder / "tokenizer_config.json",
               to_lines({{"tokenizer_class", "PreTrainedTokenizerFast"},
                         {"bos_token", boundary},
                         {"eos_token", boundary}}));
  } else if (has_token_bytes()) {
    write_file(folder / kLlmcName, llmc_file(*known_));
  }
}

}  // namespace kiln
