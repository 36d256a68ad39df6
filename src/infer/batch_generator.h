#pragma once

#include <deque>

#include "infer/completion.h"
#include "infer/loaded_model.h"
#include "model/kv_cache.h"
#include "ops/plan.h"

namespace kiln {

struct BatchLimits {
  int64_t sequences = 32;  ///< The most that run at once.
  /// The cache's memory. By default it holds 2048 tokens for each sequence and at least one whole
  /// context, but takes no more than half of the memory that the model leaves.
  std::optional<int64_t> cache_mib{};
  int64_t longest = INT32_MAX;  ///< No sequence will have more tokens, so the cache may be smaller.
};

/// Generates for many sequences at once, which join and leave between its steps. Their keys and
/// values share a cache of pages. If that runs out, the youngest sequence gives up its pages, and
/// is read again once there is room. A long prompt is read a part at a time, beside the others.
class BatchGenerator {
 public:
  /// Ids from `vocab` on are never drawn.
  BatchGenerator(const Compute& compute, const ModelSource& model, int64_t vocab,
                 const BatchLimits& limits);

  /// The most tokens that a sequence can look back on, by the model and by the cache.
  [[nodiscard]] int64_t context() const { return sizes_.context; }
  /// Rejects a prompt that is empty or too long, or has ids that the model lacks. Any thread may
  /// call it.
  void check(const CompletionRequest& request) const;

  /// It starts when there is room, and leaves when it has ended, for whatever reason.
  void add(std::shared_ptr<Completion> completion);
  /// Those that run or wait.
  [[nodiscard]] int64_t size() const { return std::ssize(running_) + std::ssize(waiting_); }
  /// Gives each running sequence its next token, or reads more of its prompt.
  void step();
  /// Cancels all that run or wait.
  void clear();

 private:
  struct Sizes {
    int64_t sequences, step_tokens, step_logits, pages, context, bytes;
  };
  struct Sequence {
    std::shared_ptr<Completion> completion;
    std::vector<int32_t> tokens;  ///< The prompt and all that followed.
    std::vector<int32_t> pages{};
    int64_t cached = 0;  ///< So many of the tokens are in the cache.
    int64_t scored = 1;  ///< The first token of the prompt that has yet to get its log-probability.

    /// Whether the logits after the token at this position have a use.
    [[nodiscard]] bool wants_logits(int64_t position) const;
  };
  struct Row {
    Sequence* sequence;
    int64_t position;
  };

  BatchGenerator(const Compute& compute, const InferenceWeights& source, int64_t vocab,
                 const BatchLimits& limits);
  [[nodiscard]] static Sizes plan(const Compute& compute, const InferenceWeights& source,
                                  const BatchLimits& limits);

  bool take_pages(Sequence& sequence);
  void release_pages(Sequence& sequence);
  void update_batch();
  [[nodiscard]] std::vector<Row> next_rows();
  /// Returns host logits for those rows that want them.
  [[nodiscard]] Tensor run_model(const std::vector<Row>& rows);
  void use_logits(const std::vector<Row>& rows, const Tensor& logits) const;

  int64_t vocab_;
  Sizes sizes_;
  Workspace workspace_;
  Weights weights_;
  KvCache cache_;
  std::vector<int32_t> free_pages_;
  std::deque<Sequence> running_, waiting_;  ///< The oldest come first.
};

/// Runs one request, and hands `on_text` what each step adds. If that returns false, it ends.
[[nodiscard]] CompletionPart complete(BatchGenerator& generator, const Tokenizer& tokenizer,
                                      const CompletionRequest& request,
                                      const std::function<bool(std::string_view)>& on_text);

/// Runs the requests, and hands `use` each whole answer in their order.
void complete_all(BatchGenerator& generator, const Tokenizer& tokenizer,
                  const std::vector<CompletionRequest>& requests,
                  const std::function<void(std::size_t index, const CompletionPart&)>& use);

/// The limits with `longest` and `sequences` lowered to what these requests need.
[[nodiscard]] BatchLimits limits_for(const std::vector<CompletionRequest>& requests,
                                     BatchLimits limits);

}  // namespace kiln
