#include "tokenizer/special_tokens.h"

#include <algorithm>

#include "core/check.h"
#include "tokenizer/jinja/builtins.h"

namespace kiln {

std::vector<AddedToken> special_tokens_in(const Tokenizer& tokenizer) {
  std::vector<AddedToken> tokens;
  if (!tokenizer.can_encode()) return tokens;
  const EncodingRules& rules = *tokenizer.vocabulary().rules;
  for (const AddedTokens* added : {&rules.added, &rules.normalized_added}) {
    std::copy_if(added->all().begin(), added->all().end(), std::back_inserter(tokens),
                 [](const AddedToken& token) { return token.special; });
  }
  return tokens;
}

bool has_role(const AddedToken& token, const Tokenizer& tokenizer) {
  const Vocabulary& known = tokenizer.vocabulary();
  const int32_t id = token.id;
  // Some templates put a role's token together, and so never spell it.
  return id == known.bos || id == known.pad || id == known.prefix || id == known.suffix ||
         std::binary_search(known.stop_tokens.begin(), known.stop_tokens.end(), id) ||
         jinja::is_among(token.text,
                         " <|endoftext|> <|begin_of_text|> <|end_of_text|> <s> </s> <bos> <eos>"
                         " <unk> <pad> <|im_start|> <|im_end|> <|system|> <|user|> <|assistant|>"
                         " <|tool|> ");
}

SpecialTokenMode special_token_mode(bool as_ids, bool as_text) {
  if (as_ids && as_text) reject("--special-tokens excludes --no-special-tokens");
  if (as_text) return SpecialTokenMode::kText;
  return as_ids ? SpecialTokenMode::kIds : SpecialTokenMode::kAuto;
}

ControlTokens::ControlTokens(const Tokenizer& tokenizer) {
  const NamedTexts& templates = tokenizer.chat_templates();
  for (const AddedToken& token : special_tokens_in(tokenizer)) {
    const auto writes_it = [&](const auto& named) {
      return named.second.find(token.text) != std::string::npos;
    };
    if (!has_role(token, tokenizer) && std::none_of(templates.begin(), templates.end(), writes_it))
      continue;
    // A token that is found after normalizing is spelled with the space that was put before it.
    constexpr std::string_view kSpaceMark = "▁";
    const bool has_mark = token.text.starts_with(kSpaceMark) && token.text != kSpaceMark;
    names_[token.id] = token.text.substr(has_mark ? kSpaceMark.size() : 0);
    tokens_.add({names_[token.id], token.id, true});
  }
}

void ControlTokens::refuse_mere_mention(std::string_view text, std::string_view place) const {
  std::vector<int32_t> ids;
  bool opens_with_text = false;
  bool closes_with_text = false;
  bool touches_line_end = false;
  tokens_.split(text, true, ids, [&](std::string_view stretch) {
    const bool is_first = stretch.data() == text.data();
    const bool is_last = stretch.data() + stretch.size() == text.data() + text.size();
    const std::size_t visible = stretch.find_first_not_of(" \t\r");
    const bool is_blank = visible == std::string_view::npos;
    opens_with_text = opens_with_text || is_first;
    closes_with_text = is_last && !is_blank;
    touches_line_end = touches_line_end || (!is_first && !is_blank && stretch[visible] == '\n') ||
                       (!is_last && stretch.back() == '\n');
  });
  if (ids.empty() || !opens_with_text || !closes_with_text || touches_line_end) return;
  reject(
      "{} spells the special token {} in the middle of a line; give --special-tokens if it is "
      "that token, or --no-special-tokens if it is plain text",
      place, names_.at(ids[0]));
}

}  // namespace kiln
