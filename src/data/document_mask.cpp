#include "data/document_mask.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "data/holdout.h"
#include "tokenizer/chat_template.h"

namespace kiln {
namespace {

/// The ids of a chat up to the first word of the assistant's turn, and up to that of the user's
/// second turn.
std::vector<std::vector<int32_t>> turn_openings(const Tokenizer& tokenizer) try {
  ChatTemplate chat(tokenizer);
  const auto asking = [&](const char* word) {
    return chat.prompt({{"user", "One"}, {"assistant", "Two"}, {"user", word}});
  };
  std::vector<int32_t> common = asking("Three");
  common.erase(std::ranges::mismatch(common, asking("Four")).in1, common.end());
  if (common.empty()) return {};
  return {chat.prompt({{"user", "One"}}), common};
} catch (const InputError&) {
  return {};  // Text needs no template, so one that kiln cannot run is no fault here.
}

}  // namespace

DocumentMask::DocumentMask(const Tokenizer& tokenizer)
    : start_(tokenizer.document_start()), end_(tokenizer.document_end()) {
  if (!tokenizer.has_token_bytes() && tokenizer.vocab() != kGpt2Vocab)
    reject("--document-mask on needs to know the token that starts a document; give --tokenizer");
}

void DocumentMask::check_against_chats(const TokenStream& text, const Tokenizer& tokenizer) const {
  if (tokenizer.chat_templates().empty() || !tokenizer.can_encode()) return;
  const std::vector<int32_t> sample = sample_of(text);
  for (const std::vector<int32_t>& opening : turn_openings(tokenizer)) {
    const auto is_separator = [&](int32_t id) { return id == start_ || id == end_; };
    const auto separator = std::find_if(opening.rbegin(), opening.rend() - 1, is_separator);
    if (separator == opening.rend() - 1 || separator == opening.rbegin()) continue;
    if (std::ranges::search(sample, std::span(separator.base() - 1, opening.end())).empty())
      continue;
    reject(
        "the text holds rendered chats, in which {} ends turns as well as documents, so the "
        "document mask would hide each turn from the next; give --document-mask off, or the chats "
        "as messages",
        tokenizer.decode({&*separator, 1}));
  }
}

Batch DocumentMask::applied_to(Batch rows) const {
  rows.positions = host_tensor(rows.tokens.shape(), DType::kI32);
  rows.sequence_starts = host_tensor(rows.tokens.shape(), DType::kI32);
  const std::span<int32_t> tokens = elements<int32_t>(rows.tokens);
  const std::span<int32_t> positions = elements<int32_t>(rows.positions);
  const std::span<int32_t> starts = elements<int32_t>(rows.sequence_starts);
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    const auto t = static_cast<int32_t>(i % rows.tokens.cols());
    const bool begins = t == 0 || tokens[i] == start_ || tokens[i - 1] == end_;
    starts[i] = begins ? t : starts[i - 1];
    positions[i] = t - starts[i];
  }
  return rows;
}

}  // namespace kiln
