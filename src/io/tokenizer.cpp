#include "io/tokenizer.h"

#include "io/json.h"
#include "model/config.h"

namespace kiln {
namespace {

constexpr int32_t kLlmcMagic = 20240328;
constexpr std::string_view kLlmcName = "gpt2_tokenizer.bin";
constexpr std::string_view kHfName = "tokenizer.json";
constexpr std::string_view kEndOfText = "<|endoftext|>";
constexpr int32_t kByteValues = 256;

/// Byte-level tokenizers spell each byte as a visible character: itself in Latin-1 if that is
/// visible, or else the next unused code point from 256 on.
Json byte_vocabulary() {
  Json vocabulary = Json::object();
  unsigned spare = kByteValues;
  for (unsigned byte = 0; byte < kByteValues; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    const unsigned code = visible ? byte : spare++;
    const std::string utf8 = code < 0x80 ? std::string{static_cast<char>(code)}
                                         : std::string{static_cast<char>(0xc0U | (code >> 6U)),
                                                       static_cast<char>(0x80U | (code & 0x3fU))};
    vocabulary[utf8] = byte;
  }
  vocabulary[std::string(kEndOfText)] = kByteValues;
  return vocabulary;
}

/// A byte-level BPE with no merges.
Json bytes_tokenizer_json() {
  const Json byte_level{{"type", "ByteLevel"},
                        {"add_prefix_space", false},
                        {"trim_offsets", true},
                        {"use_regex", false}};
  const Json end_of_text{{"id", kByteValues}, {"content", kEndOfText}, {"single_word", false},
                         {"lstrip", false},   {"rstrip", false},       {"normalized", false},
                         {"special", true}};
  return {{"version", "1.0"},
          {"added_tokens", Json::array({end_of_text})},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}};
}

bool describes_bytes(const Json& json) {
  const Json& model = json.at("model");
  return model.contains("vocab") && model["vocab"].size() == kByteValues + 1 &&
         nlohmann::json(model["vocab"]) == nlohmann::json(byte_vocabulary());
}

}  // namespace

Tokenizer Tokenizer::named(const std::string& name) {
  if (name == "bytes") return bytes();
  if (name == "gpt2") return gpt2();
  if (!std::filesystem::exists(name)) {
    reject("--tokenizer {}: expected bytes, gpt2 or the path of llm.c's tokenizer file", name);
  }
  return from_llmc_file(name);
}

Tokenizer Tokenizer::bytes() {
  Tokenizer tokenizer;
  tokenizer.vocab_ = kByteValues + 1;
  tokenizer.end_of_text_ = kByteValues;
  tokenizer.is_bytes_ = true;
  for (int byte = 0; byte < kByteValues; ++byte) {
    tokenizer.spellings_.emplace_back(1, static_cast<char>(byte));
  }
  tokenizer.spellings_.emplace_back(kEndOfText);
  return tokenizer;
}

Tokenizer Tokenizer::gpt2() {
  Tokenizer tokenizer;
  tokenizer.vocab_ = kGpt2Vocab;
  tokenizer.end_of_text_ = kGpt2Vocab - 1;
  return tokenizer;
}

Tokenizer Tokenizer::from_llmc_file(const Path& path) {
  const MappedFile file(path);
  const LlmcHeader header = LlmcHeader::read(file, kLlmcMagic, "an llm.c tokenizer");
  if (header.version() != 1 && header.version() != 2) {
    reject("{} is a tokenizer of version {}; expected 1 or 2", file.name(), header.version());
  }
  Tokenizer tokenizer = gpt2();
  tokenizer.vocab_ = header.words[2];
  if (header.version() == 2) tokenizer.end_of_text_ = header.words[3];
  if (tokenizer.end_of_text_ < 0 || tokenizer.end_of_text_ >= tokenizer.vocab_) {
    reject("{}: end-of-text is {}, outside its {} tokens", file.name(), tokenizer.end_of_text_,
           tokenizer.vocab_);
  }
  std::string_view rest = file.text().substr(LlmcHeader::kBytes);
  for (int64_t id = 0; id < tokenizer.vocab_; ++id) {
    const std::size_t length = rest.empty() ? 0 : static_cast<unsigned char>(rest[0]);
    if (length == 0 || length >= rest.size()) {
      reject("{} is cut short or damaged: expected {} tokens, found {}", file.name(),
             tokenizer.vocab_, id);
    }
    tokenizer.spellings_.emplace_back(rest.substr(1, length));
    rest.remove_prefix(length + 1);
  }
  return tokenizer;
}

std::optional<Tokenizer> Tokenizer::saved_in(const Path& folder) {
  if (std::filesystem::exists(folder / kLlmcName)) return from_llmc_file(folder / kLlmcName);
  if (!std::filesystem::exists(folder / kHfName)) return std::nullopt;
  const MappedFile file(folder / kHfName);
  // An ordered object takes quadratic time to parse, and GPT-2's vocabulary would take seconds.
  constexpr int64_t kLargestBytesFile = 64 << 10;
  if (file.size() <= kLargestBytesFile &&
      read_json_object(file.text(), file.name(), describes_bytes)) {
    return bytes();
  }
  return gpt2();
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  std::string text;
  for (const int32_t token : tokens) {
    text += has_spellings() ? spellings_.at(token)
                            : fmt::format("{}{}", text.empty() ? "" : " ", token);
  }
  return text;
}

std::string Tokenizer::llmc_file() const {
  const LlmcHeader header{{kLlmcMagic, 2, static_cast<int32_t>(vocab_), end_of_text_}};
  std::string bytes(header.bytes());
  for (const std::string& spelling : spellings_) {
    bytes += static_cast<char>(spelling.size()) + spelling;
  }
  return bytes;
}

void Tokenizer::save(const Path& folder) const {
  if (is_bytes_) {
    const Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
                      {"bos_token", kEndOfText},
                      {"eos_token", kEndOfText}};
    write_file(folder / kHfName, bytes_tokenizer_json().dump(1) + "\n");
    write_file(folder / "tokenizer_config.json", config.dump(2) + "\n");
  } else if (has_spellings()) {
    write_file(folder / kLlmcName, llmc_file());
  }
}

}  // namespace kiln
