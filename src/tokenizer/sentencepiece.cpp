#include "tokenizer/sentencepiece.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_set>

#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

/// The fields of one message in Protocol Buffers' wire format, in their order.
class ProtoFields {
 public:
  ProtoFields(std::string_view bytes, const std::string& source) : rest_(bytes), source_(source) {}

  /// Moves to the next field, and returns its number. It is 0 at the end.
  uint64_t next() {
    if (rest_.empty()) return 0;
    const uint64_t key = varint();
    value_ = 0;
    bytes_ = {};
    switch (key % 8) {
      case 0:
        value_ = varint();
        break;
      case 1:
      case 5:
        bytes_ = take(key % 8 == 1 ? 8 : 4);
        for (std::size_t i = bytes_.size(); i > 0; --i)
          value_ = 256 * value_ + static_cast<uint8_t>(bytes_[i - 1]);
        break;
      case 2:
        bytes_ = take(varint());
        break;
      default:
        refuse();
    }
    if (key / 8 == 0) refuse();
    return key / 8;
  }

  [[nodiscard]] uint64_t value() const { return value_; }
  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] ProtoFields message() const { return {bytes_, source_}; }

  [[noreturn]] void refuse() const {
    reject("{} is damaged, or is no SentencePiece model; give a tokenizer.json with --tokenizer",
           source_);
  }

 private:
  std::string_view take(uint64_t count) {
    if (count > rest_.size()) refuse();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t varint() {
    uint64_t result = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = static_cast<uint8_t>(take(1)[0]);
      result |= (byte & 0x7fU) << shift;
      if (byte < 0x80) return result;
    }
    refuse();
  }

  std::string_view rest_;
  const std::string& source_;
  uint64_t value_ = 0;
  std::string_view bytes_;
};

// The numbers and defaults below are those of sentencepiece_model.proto.

struct Piece {
  static constexpr uint64_t kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4;

  std::string_view text;
  float score = 0;
  uint64_t type = kNormal;

  [[nodiscard]] bool merges() const { return type == kNormal || type == kUserDefined; }
};

struct ModelProto {
  static constexpr uint64_t kUnigram = 1, kBpe = 2;

  std::vector<Piece> pieces;
  uint64_t type = kUnigram;
  bool byte_fallback = false;
  bool space_is_suffix = false;
  bool has_rules = false;
  bool adds_space = true;
  bool removes_extra_spaces = true;
  bool marks_spaces = true;
};

Piece piece_in(ProtoFields fields) {
  constexpr std::size_t kLongestPiece = 1024;
  Piece piece;
  while (const uint64_t field = fields.next()) {
    if (field == 1) piece.text = fields.bytes();
    if (field == 2) piece.score = std::bit_cast<float>(static_cast<uint32_t>(fields.value()));
    if (field == 3) piece.type = fields.value();
  }
  if (piece.text.empty() || piece.text.size() > kLongestPiece ||
      utf8_length(piece.text) < piece.text.size() || std::isnan(piece.score))
    fields.refuse();
  return piece;
}

void read_trainer_spec(ProtoFields fields, ModelProto& model) {
  while (const uint64_t field = fields.next()) {
    if (field == 3) model.type = fields.value();
    if (field == 24) model.space_is_suffix = fields.value() != 0;
    if (field == 35) model.byte_fallback = fields.value() != 0;
  }
}

void read_normalizer_spec(ProtoFields fields, ModelProto& model) {
  while (const uint64_t field = fields.next()) {
    if (field == 2) model.has_rules = !fields.bytes().empty();
    if (field == 3) model.adds_space = fields.value() != 0;
    if (field == 4) model.removes_extra_spaces = fields.value() != 0;
    if (field == 5) model.marks_spaces = fields.value() != 0;
  }
}

ModelProto model_in(ProtoFields fields) {
  constexpr std::size_t kMostPieces = 1 << 21;
  ModelProto model;
  while (const uint64_t field = fields.next()) {
    if (field == 1) model.pieces.push_back(piece_in(fields.message()));
    if (field == 2) read_trainer_spec(fields.message(), model);
    if (field == 3) read_normalizer_spec(fields.message(), model);
    if (model.pieces.size() > kMostPieces) fields.refuse();
  }
  if (model.pieces.empty()) fields.refuse();
  return model;
}

/// SentencePiece lists no merges. It joins any two neighbours that spell a piece, the one with the
/// highest score first.
ParsedJson merges_for(std::vector<Piece> pieces) {
  std::erase_if(pieces, [](const Piece& piece) { return !piece.merges(); });
  std::unordered_set<std::string_view> known;
  std::multimap<float, std::string_view, std::greater<>> by_score;
  for (const Piece& piece : pieces) {
    known.insert(piece.text);
    by_score.emplace(piece.score, piece.text);
  }
  ParsedJson merges = ParsedJson::array();
  for (const auto& [score, text] : by_score) {
    for (std::size_t cut = text.size() - 1; cut > 0; --cut) {
      if (known.contains(text.substr(0, cut)) && known.contains(text.substr(cut)))
        merges.push_back(ParsedJson::array({text.substr(0, cut), text.substr(cut)}));
    }
  }
  return merges;
}

ParsedJson pipeline_for(const ModelProto& model) {
  const auto replace = [](const char* from, const char* to) {
    return ParsedJson{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
  };
  ParsedJson normalizers = ParsedJson::array({replace(" ", "▁")});
  ParsedJson decoders =
      ParsedJson::array({replace("▁", " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (model.adds_space) {
    normalizers.insert(normalizers.begin(), ParsedJson{{"type", "Prepend"}, {"prepend", "▁"}});
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return {{"version", "1.0"},
          {"added_tokens", ParsedJson::array()},
          {"normalizer", {{"type", "Sequence"}, {"normalizers", normalizers}}},
          {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}},
          {"model", {{"type", "BPE"}, {"fuse_unk", true}, {"byte_fallback", model.byte_fallback}}}};
}

}  // namespace

SentencePieceModel read_sentencepiece(std::string_view bytes, const std::string& source) {
  const ProtoFields fields(bytes, source);
  const ModelProto model = model_in(fields);
  const auto refuse = [&](const char* reason) {
    reject("{} {}, which kiln does not read; give another tokenizer with --tokenizer", source,
           reason);
  };
  if (model.type != ModelProto::kBpe) refuse("is a model of another type than BPE");
  if (model.has_rules) refuse("has rules of normalization");
  if (model.space_is_suffix || !model.marks_spaces) refuse("marks spaces in a way of its own");
  ParsedJson json = pipeline_for(model);
  ParsedJson& vocab = json["model"]["vocab"];
  for (int64_t id = 0; id < std::ssize(model.pieces); ++id) {
    const Piece& piece = model.pieces[id];
    const std::string name(piece.text);
    if (!vocab.emplace(name, id).second) fields.refuse();
    if (piece.type == Piece::kUnknown) json["model"]["unk_token"] = name;
    if (piece.type < Piece::kUnknown || piece.type > Piece::kUserDefined) continue;
    json["added_tokens"].push_back(added_token_json(name, id, piece.type != Piece::kUserDefined));
    json["added_tokens"].back()["normalized"] = false;
  }
  json["model"]["merges"] = merges_for(model.pieces);
  return {std::move(json), model.removes_extra_spaces};
}

}  // namespace kiln
