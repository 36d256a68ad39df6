#include "tokenizer/chat_encoder.h"

#include <algorithm>

#include "core/check.h"
#include "tokenizer/origins.h"

namespace kiln {
namespace {

const EncodingRules& rules_for_chats(const Tokenizer& tokenizer) {
  std::ignore = tokenizer.encoder(true, "a chat");
  return *tokenizer.vocabulary().rules;
}

}  // namespace

/// All special tokens, and the others that are looked for before the text is normalized.
struct ChatEncoder::Matcher {
  AddedTokens tokens;
  std::unordered_map<int32_t, std::string> spellings;
};

ChatEncoder::ChatEncoder(Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)), words_(rules_for_chats(tokenizer_).bpe) {
  const EncodingRules& rules = *tokenizer_.vocabulary().rules;
  Matcher matcher{rules.added, {}};
  for (const AddedToken& token : rules.normalized_added.all()) {
    if (!token.special) continue;
    if (rules.normalizer.apply("a", false) != "a") {
      reject(
          "the tokenizer finds its special token {} only after a space, which breaks chats; set "
          "its \"normalized\" to false in tokenizer.json",
          token.text);
    }
    matcher.tokens.add(token);
  }
  for (const AddedToken& token : matcher.tokens.all()) matcher.spellings[token.id] = token.text;
  matcher_ = std::make_shared<const Matcher>(std::move(matcher));
}

void ChatEncoder::set_spellers(std::vector<Speller> spellers) {
  spellers_ = std::make_shared<const std::vector<Speller>>(std::move(spellers));
}

bool ChatEncoder::may_spell(jinja::Origin origin, int32_t id) const {
  const Speller speller = spellers_ ? (*spellers_)[id] : Speller::kTemplate;
  return is_templates(origin) || speller == Speller::kAnyone ||
         (speller == Speller::kTemplateOrAssistant && is_assistants(origin));
}

ChatEncoder::Pieces ChatEncoder::split_at_all_tokens(std::string_view text) const {
  Pieces pieces;
  std::vector<int32_t> ids;
  std::size_t at = 0;
  // Only white space lies between a token and what came before it.
  const auto place_new_tokens = [&] {
    for (std::size_t i = pieces.tokens.size(); i < ids.size(); ++i) {
      const std::string& spelling = matcher_->spellings.at(ids[i]);
      const std::size_t begin = std::min(text.find(spelling, at), text.size() - spelling.size());
      at = begin + spelling.size();
      pieces.tokens.push_back({{begin, at}, ids[i]});
    }
  };
  matcher_->tokens.split(text, true, ids, [&](std::string_view stretch) {
    place_new_tokens();
    const std::size_t begin = stretch.data() - text.data();
    at = begin + stretch.size();
    pieces.stretches.push_back({begin, at});
  });
  place_new_tokens();
  return pieces;
}

ChatEncoder::Pieces ChatEncoder::split(const jinja::Text& text) const {
  // The search runs on a copy, in which each special token that a message may not spell is broken
  // by a byte that no token has. That may uncover another token within it.
  std::string searched = text.bytes;
  for (;;) {
    Pieces pieces = split_at_all_tokens(searched);
    bool is_clean = true;
    for (const auto& [span, id] : pieces.tokens) {
      if (!tokenizer_.vocabulary().special[id]) continue;
      for (std::size_t at = span.begin; at < span.end; ++at) {
        if (may_spell(text.origins[at], id)) continue;
        searched[at] = '\xff';
        is_clean = false;
      }
    }
    if (is_clean) return pieces;
  }
}

std::vector<int32_t> ChatEncoder::encode_stretch(std::string_view text, TextSpan stretch,
                                                 TextPlace place) {
  const EncodingRules& rules = *tokenizer_.vocabulary().rules;
  const std::string normalized = rules.normalizer.apply(
      text.substr(stretch.begin, stretch.end - stretch.begin), place == TextPlace::kContinued);
  std::vector<int32_t> ids;
  rules.normalized_added.split(normalized, false, ids, [&](std::string_view part) {
    rules.pretokenizer.split(part, part.data() == normalized.data() ? place : TextPlace::kInside,
                             [&](std::string_view word) { words_.encode(word, ids); });
  });
  return ids;
}

void ChatEncoder::append_stretch(std::string_view text, TextSpan stretch, TextPlace place,
                                 std::span<const TextSpan> scored, Example& example) {
  const std::vector<std::string>& spellings = tokenizer_.vocabulary().token_bytes;
  // Normalizing moves bytes. So an offset is found by the length of the tokens of all before it.
  const auto among_tokens = [&](std::size_t offset) -> std::size_t {
    if (offset <= stretch.begin) return 0;
    if (offset >= stretch.end) return SIZE_MAX;
    std::size_t length = 0;
    for (const int32_t id : encode_stretch(text, {stretch.begin, offset}, place))
      length += spellings[id].size();
    return length;
  };
  const std::vector<int32_t> ids = encode_stretch(text, stretch, place);
  const std::size_t first = example.ids.size();
  example.ids.insert(example.ids.end(), ids.begin(), ids.end());
  example.scored.resize(example.ids.size());
  for (const TextSpan& span : scored) {
    if (span.begin >= stretch.end) break;
    const std::size_t begin = among_tokens(span.begin);
    const std::size_t end = among_tokens(span.end);
    for (std::size_t i = 0, at = 0; i < ids.size() && at < end; ++i) {
      at += spellings[ids[i]].size();
      if (at > begin) example.scored[first + i] = 1;
    }
  }
}

Example ChatEncoder::encode(std::string_view text, const Pieces& pieces,
                            std::span<const TextSpan> scored, TextPlace opening) {
  Example example;
  auto stretch = pieces.stretches.begin();
  auto token = pieces.tokens.begin();
  while (stretch != pieces.stretches.end() || token != pieces.tokens.end()) {
    const bool is_token = stretch == pieces.stretches.end() ||
                          (token != pieces.tokens.end() && token->span.begin < stretch->begin);
    const TextSpan span = is_token ? token->span : *stretch++;
    while (!scored.empty() && scored[0].end <= span.begin) scored = scored.subspan(1);
    if (is_token) {
      example.ids.push_back((token++)->id);
      example.scored.push_back(!scored.empty() && scored[0].begin < span.end ? 1 : 0);
    } else {
      append_stretch(text, span, span.begin == 0 ? opening : TextPlace::kInside, scored, example);
    }
  }
  return example;
}

}  // namespace kiln
