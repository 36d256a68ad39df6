#include "tokenizer/hf_tokenizer.h"

#include <algorithm>

#include "core/parse.h"
#include "system/json.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr const char* kEndOfText = "<|endoftext|>";
constexpr unsigned kByteValues = 256;

/// These files spell each byte as a visible character: itself in Latin-1 if that is visible, or
/// else the next unused code point from 256 on.
std::vector<std::string> byte_spellings() {
  std::vector<std::string> token_bytes;
  unsigned spare = kByteValues;
  for (unsigned byte = 0; byte < kByteValues; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    const unsigned code = visible ? byte : spare++;
    token_bytes.push_back(code < 0x80 ? std::string{static_cast<char>(code)}
                                      : std::string{static_cast<char>(0xc0U | (code >> 6U)),
                                                    static_cast<char>(0x80U | (code & 0x3fU))});
  }
  return token_bytes;
}

/// A token with a character that stands for no byte is taken as it is written.
std::string unspelled(const std::string& spelling) {
  static const std::unordered_map<char32_t, char> byte_of = [] {
    std::unordered_map<char32_t, char> map;
    for (const std::string& one : byte_spellings())
      map.emplace(first_character(one).code, static_cast<char>(map.size()));
    return map;
  }();
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const Character character = first_character(rest);
    const auto found = byte_of.find(character.code);
    if (found == byte_of.end()) return spelling;
    bytes += found->second;
    rest.remove_prefix(character.length);
  }
  return bytes;
}

std::string tokenizer_json(const ParsedJson& vocab, const ParsedJson& merges) {
  const ParsedJson byte_level{{"type", "ByteLevel"},
                              {"add_prefix_space", false},
                              {"trim_offsets", true},
                              {"use_regex", true}};
  const ParsedJson end_of_text{{"id", vocab.value(kEndOfText, ParsedJson(vocab.size()))},
                               {"content", kEndOfText},
                               {"single_word", false},
                               {"lstrip", false},
                               {"rstrip", false},
                               {"normalized", false},
                               {"special", true}};
  const ParsedJson json{{"version", "1.0"},
                        {"added_tokens", ParsedJson::array({end_of_text})},
                        {"pre_tokenizer", byte_level},
                        {"decoder", byte_level},
                        {"model", {{"type", "BPE"}, {"vocab", vocab}, {"merges", merges}}}};
  return json.dump(-1, ' ', false, ParsedJson::error_handler_t::replace) + "\n";
}

class Parser {
 public:
  Parser(const ParsedJson& json, const std::string& source) : json_(json), source_(source) {}

  Vocabulary parse() {
    check_kind();
    const ParsedJson& vocab = json_.at("model").at("vocab");
    const ParsedJson added = json_.value("added_tokens", ParsedJson::array());
    if (!vocab.is_object())
      reject("{}: model.vocab is {}, expected an object", source_, vocab.type_name());
    // Ids may leave gaps, but not so many that a small file takes much memory.
    highest_id_ = 2 * static_cast<int64_t>(vocab.size() + added.size());
    for (const auto& [spelling, id] : vocab.items())
      ids_[spelling] = add_token(id, unspelled(spelling));
    const std::vector<std::string> bytes = byte_spellings();
    std::transform(bytes.begin(), bytes.end(), bpe_.byte_tokens.begin(),
                   [&](const std::string& byte) { return id_of(byte); });
    int32_t rank = 0;
    for (const ParsedJson& merge : json_.at("model").at("merges")) add_merge(merge, rank++);
    for (const ParsedJson& token : added) add_added(token);
    const int32_t boundary = end_of_text();
    return {std::ssize(spellings_), boundary, std::move(spellings_), std::move(bpe_)};
  }

 private:
  /// A field that is missing or null asks for nothing.
  void expect(const ParsedJson& object, std::string_view place, const char* field,
              const ParsedJson& only) const {
    const auto found = object.find(field);
    if (found == object.end() || found->is_null() || *found == only) return;
    reject("{}: {}{} is {}, and kiln reads only {}", source_, place, field, excerpt(*found),
           excerpt(only));
  }

  void check_kind() const {
    const ParsedJson& model = json_.at("model");
    expect(model, "model.", "type", "BPE");
    expect(model, "model.", "dropout", 0);
    expect(model, "model.", "continuing_subword_prefix", "");
    expect(model, "model.", "end_of_word_suffix", "");
    expect(model, "model.", "ignore_merges", false);
    expect(json_, "", "normalizer", nullptr);
    const ParsedJson& splitter = json_.at("pre_tokenizer");
    if (!splitter.contains("type"))
      reject("{}: pre_tokenizer is {}, and kiln reads only ByteLevel", source_, excerpt(splitter));
    expect(splitter, "pre_tokenizer.", "type", "ByteLevel");
    expect(splitter, "pre_tokenizer.", "add_prefix_space", false);
    if (!model.at("merges").empty()) expect(splitter, "pre_tokenizer.", "use_regex", true);
  }

  int32_t add_token(const ParsedJson& id, std::string bytes) {
    const int64_t token = whole_number(id, 0, highest_id_, source_, "a token's id");
    spellings_.resize(std::max(std::ssize(spellings_), token + 1));
    if (!spellings_[token].empty() && spellings_[token] != bytes)
      reject("{}: two tokens have the id {}", source_, token);
    spellings_[token] = std::move(bytes);
    return static_cast<int32_t>(token);
  }

  [[nodiscard]] int32_t id_of(const std::string& spelling) const {
    const auto found = ids_.find(spelling);
    if (found == ids_.end())
      reject("{}: the vocabulary lacks the token {}", source_, excerpt(spelling));
    return found->second;
  }

  /// Older files write "a b", and newer ones ["a", "b"].
  void add_merge(const ParsedJson& merge, int32_t rank) {
    std::pair<std::string, std::string> parts;
    if (merge.is_string()) {
      const auto& text = merge.get_ref<const std::string&>();
      const std::size_t space = text.find(' ');
      if (space == std::string::npos)
        reject("{}: merge {} is {}, expected two tokens", source_, rank + 1, excerpt(merge));
      parts = {text.substr(0, space), text.substr(space + 1)};
    } else {
      parts = {merge.at(0).get<std::string>(), merge.at(1).get<std::string>()};
    }
    bpe_.merges[Bpe::pair_of(id_of(parts.first), id_of(parts.second))] = {
        rank, id_of(parts.first + parts.second)};
  }

  void add_added(const ParsedJson& token) {
    for (const char* field : {"single_word", "lstrip", "rstrip"})
      expect(token, "added_tokens[].", field, false);
    const auto text = token.at("content").get<std::string>();
    // Long texts are cut at spaces, which would split such a token.
    if (text.empty() || text.find_first_of(" \t\r\n") != std::string::npos) {
      reject("{}: added_tokens has {}, and kiln reads only ones without spaces", source_,
             excerpt(text));
    }
    const int64_t id = whole_number(token.at("id"), 0, highest_id_, source_, "added_tokens[].id");
    const bool known = ids_.contains(text) && ids_.at(text) == id;
    bpe_.added.push_back(
        {text, known ? ids_.at(text) : add_token(id, text), token.value("special", false)});
  }

  [[nodiscard]] int32_t end_of_text() const {
    for (const char* text : {kEndOfText, "</s>", "<eos>"}) {
      const auto found = std::find(spellings_.begin(), spellings_.end(), text);
      if (found != spellings_.end()) return static_cast<int32_t>(found - spellings_.begin());
    }
    reject("{}: no token ends a text; expected {}, </s> or <eos>", source_, kEndOfText);
  }

  const ParsedJson& json_;
  const std::string& source_;
  int64_t highest_id_ = 0;
  std::unordered_map<std::string, int32_t> ids_;
  std::vector<std::string> spellings_;
  Bpe bpe_;
};

}  // namespace

Vocabulary parse_hf_tokenizer(std::string json, const std::string& source) {
  Vocabulary known = read_json_object(
      json, source, [&](const ParsedJson& parsed) { return Parser(parsed, source).parse(); });
  known.json = std::move(json);
  return known;
}

std::string joined_tokenizer_json(const MappedFile& vocab, const MappedFile& merges) {
  ParsedJson pairs = ParsedJson::array();
  std::string_view rest = merges.text();
  if (rest.starts_with(kUtf8Mark)) rest.remove_prefix(kUtf8Mark.size());
  while (!rest.empty()) {
    std::string_view line = take_line(rest);
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty() && !line.starts_with("#version")) pairs.push_back(line);
  }
  return tokenizer_json(parse_json_object(vocab.text(), vocab.name()), pairs);
}

std::string bytes_tokenizer_json() {
  ParsedJson vocab = ParsedJson::object();
  int32_t id = 0;
  for (const std::string& spelling : byte_spellings()) vocab[spelling] = id++;
  vocab[kEndOfText] = id;
  return tokenizer_json(vocab, ParsedJson::array());
}

}  // namespace kiln
