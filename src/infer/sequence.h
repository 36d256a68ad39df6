#pragma once

#include "infer/completion.h"
#include "infer/step_runner.h"

namespace kiln {

/// An answer that a BatchGenerator runs or has waiting.
struct Sequence {
  std::shared_ptr<Completion> completion;
  std::vector<int32_t> tokens;  ///< The prompt and all that followed.
  int64_t start = 0;            ///< So many of them have slid out of the context.
  int64_t arrival = 0;          ///< How many sequences were added before it.
  std::string owner{};          ///< Sequences share pages only if this is the same.
  PagePool::Pages pages{};
  int64_t cached = 0;  ///< So many tokens from `start` on are in the pages.
  /// The pages that it will share with the sequence before it, while those are still unread.
  int64_t awaited_pages = 0;
  int64_t scored = 1;  ///< The first token of the prompt that has yet to get its log-probability.

  // For the PrefixCache.
  PagePool::Prefix remembered{};
  int64_t known_tokens = 0;           ///< So many of its first tokens were in an earlier sequence.
  std::optional<int32_t> snapshot{};  ///< The slot of the states that it has yet to take over.

  int32_t slot = 0;             ///< Of its recurrent states, while it runs.
  bool has_sent_rules = false;  ///< The runner's LogitRules are set for it.
  std::unique_ptr<TokenConstraint> constraint{};
  bool mask_is_late = false;  ///< It has sat out a step for this token's mask.

  [[nodiscard]] const CompletionRequest& request() const { return completion->request(); }
  [[nodiscard]] int64_t length() const { return std::ssize(tokens) - start; }
  [[nodiscard]] int64_t generated() const {
    return std::ssize(tokens) - std::ssize(request().prompt);
  }
  [[nodiscard]] std::span<const int32_t> first_tokens(int64_t count) const {
    return std::span(tokens).subspan(start, count);
  }
  /// Whether all but its last token are in the cache.
  [[nodiscard]] bool is_generating() const { return cached + 1 == length(); }
  /// Whether the logits after the token at this position are to score the prompt.
  [[nodiscard]] bool wants_logits(int64_t position) const {
    return request().scores_prompt && position + 1 >= scored &&
           position + 1 < std::ssize(request().prompt);
  }
  [[nodiscard]] StepRunner::Row row(int64_t position) const {
    return {tokens[start + position], position, pages, slot, request().adapter};
  }
};

}  // namespace kiln
