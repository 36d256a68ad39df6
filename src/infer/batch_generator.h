#pragma once

#include <deque>

#include "infer/batch_limits.h"
#include "infer/prefix_cache.h"
#include "kiln/error.h"

namespace kiln {

struct PromptTooLong : InputError {
  PromptTooLong(int64_t tokens, int64_t context);
};

/// Generates for many sequences at once, which join and leave between its steps. Their keys and
/// values share a cache of pages. If that runs out, the youngest sequence gives up its pages, and
/// is read again once there is room. A short prompt is read within a step of the others, and a long
/// one a part at a time between their steps. Shorter prompts overtake a long one.
///
/// Tokens are picked on the device, several steps in a row, unless some sequence has a constraint.
class BatchGenerator {
 public:
  /// Ids from `vocab` on are never drawn. A request may choose one of the `adapters`.
  BatchGenerator(const Compute& compute, const ModelSource& model, int64_t vocab,
                 const BatchLimits& limits, const std::vector<ModelSource>& adapters = {});
  /// For weights that are on the device already, and outlive it. Its cache holds all sequences at
  /// their longest. A dry run only takes the memory.
  BatchGenerator(Executor& executor, const Weights& weights, int64_t vocab,
                 const BatchLimits& limits, std::shared_ptr<StepRunner::Recordings> kept = {});

  /// The most tokens that a sequence can look back on, by the model and by the cache.
  [[nodiscard]] int64_t context() const { return sizes_.longest; }
  /// Rejects a prompt that is empty or too long, or has ids that the model lacks. Any thread may
  /// call it.
  void check(const CompletionRequest& request) const;

  /// It starts when there is room, and leaves when it has ended, for whatever reason.
  void add(std::shared_ptr<Completion> completion);
  /// The sequences that run or wait.
  [[nodiscard]] int64_t size() const { return std::ssize(running_) + std::ssize(waiting_); }
  /// A page that sequences share counts once.
  [[nodiscard]] int64_t pages_in_use() const { return pool_.pages_in_use(); }
  /// Gives each running sequence its next tokens, or reads more of its prompt.
  void step();
  /// Reads the prompts of those that run, up to their last tokens, and picks none.
  void read_prompts();
  /// The part of the time so far that went into preparing steps of new sizes.
  [[nodiscard]] double setup_seconds() const { return runner_.setup_seconds(); }
  /// Cancels all that run or wait.
  void clear();

 private:
  struct Loaded;
  struct Row {
    Sequence* sequence;
    int64_t position;
  };

  BatchGenerator(std::shared_ptr<Loaded> loaded, int64_t vocab, const BatchLimits& limits);

  bool take_pages(Sequence& sequence, int64_t ahead = 0);

  void release_pages(Sequence& sequence);
  void update_batch();
  void start(Sequence sequence);
  void start_waiting_sequences();
  void share_prefixes();
  /// The running sequences in the order that a step serves them, each with the most rows it gets.
  [[nodiscard]] std::vector<std::pair<Sequence*, int64_t>> reading_order();
  /// The rows of prompts that the next pass reads. Each sequence's last token is left to decoding.
  [[nodiscard]] std::vector<Row> next_rows();
  /// Returns false if there was nothing to read.
  bool read();
  void score_prompts(const std::vector<Row>& rows, const Tensor& logits);
  /// The prompts' rows that the next decoding step can read, or none if they need a pass of their
  /// own.
  [[nodiscard]] std::vector<Row> joining_rows();
  /// Leaves out the sequences whose masks are not ready.
  void await_masks(std::vector<Sequence*>& sequences);
  [[nodiscard]] StepRunner::Decoded decoded_row(Sequence& sequence, int64_t steps);
  void decode(const std::vector<Row>& joining);
  void append(Sequence& sequence, const ScoredToken& token);

  std::shared_ptr<Loaded> loaded_;  ///< Null if the weights are another's.
  int64_t model_vocab_, vocab_;
  bool is_recurrent_, shares_prefixes_;

  StepSizes sizes_;
  StepRunner runner_;
  PagePool pool_;
  /// There is none for weights that are another's, since those may change.
  std::optional<PrefixCache> prefix_cache_;
  std::deque<Sequence> running_, waiting_;  ///< The oldest come first.
  int64_t arrivals_ = 0;
};

/// Runs one request, and hands `on_text` what each step adds. If that returns false, it ends.
[[nodiscard]] CompletionPart complete(BatchGenerator& generator, const Tokenizer& tokenizer,
                                      const CompletionRequest& request,
                                      const std::function<bool(std::string_view)>& on_text);

/// Runs the requests, and hands `use` each whole answer in their order.
void complete_all(BatchGenerator& generator, const Tokenizer& tokenizer,
                  const std::vector<CompletionRequest>& requests,
                  const std::function<void(std::size_t index, const CompletionPart&)>& use);

}  // namespace kiln
