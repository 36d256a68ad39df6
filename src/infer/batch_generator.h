#pragma once

#include <deque>

#include "infer/batch_limits.h"
#include "infer/page_pool.h"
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
/// Tokens are picked on the device, several steps in a row. Only while some sequence needs its
/// logits on the host, for a penalty or for log-probabilities, all are picked there, a step at a
/// time.
class BatchGenerator {
 public:
  /// Ids from `vocab` on are never drawn.
  BatchGenerator(const Compute& compute, const ModelSource& model, int64_t vocab,
                 const BatchLimits& limits);
  /// For weights that are on the device already, and outlive it. Its cache holds all sequences at
  /// their longest. A dry run only takes the memory.
  BatchGenerator(Executor& executor, const Weights& weights, int64_t vocab,
                 const BatchLimits& limits);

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
  struct Sequence {
    std::shared_ptr<Completion> completion;
    std::vector<int32_t> tokens;  ///< The prompt and all that followed.
    int64_t start = 0;            ///< So many of them have slid out of the context.
    int64_t arrival = 0;          ///< How many sequences were added before it.
    std::string owner{};          ///< Sequences share pages only if this is the same.
    PagePool::Pages pages{};
    PagePool::Prefix remembered{};
    int32_t slot = 0;    ///< Of its recurrent states, while it runs.
    int64_t cached = 0;  ///< So many of the rest are in the cache.
    int64_t scored = 1;  ///< The first token of the prompt that has yet to get its log-probability.
    /// The pages that it will share with the sequence before it, while those are still unread.
    int64_t awaited_pages = 0;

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
    [[nodiscard]] bool needs_host() const;
    /// Whether the logits after the token at this position have a use.
    [[nodiscard]] bool wants_logits(int64_t position) const;
    [[nodiscard]] StepRunner::Row row(int64_t position) const {
      return {tokens[start + position], position, pages, slot};
    }
  };
  struct Row {
    Sequence* sequence;
    int64_t position;
  };

  BatchGenerator(std::shared_ptr<Loaded> loaded, int64_t vocab, const BatchLimits& limits);

  bool take_pages(Sequence& sequence, int64_t ahead = 0);
  void recall_pages(Sequence& sequence);
  void release_pages(Sequence& sequence);
  void update_batch();
  void start(Sequence sequence);
  void start_waiting_sequences();
  void share_prefixes();
  /// The running sequences in the order that a step serves them, each with the most rows it gets.
  [[nodiscard]] std::vector<std::pair<Sequence*, int64_t>> reading_order();
  /// Without `with_logits`, each sequence's last token is left out.
  [[nodiscard]] std::vector<Row> next_rows(bool with_logits);
  /// Returns false if there was nothing to read.
  bool read(bool with_logits);
  void use_logits(const std::vector<Row>& rows, const Tensor& logits);
  /// The prompts' rows that the next decoding step can read, or none if they need a pass of their
  /// own.
  [[nodiscard]] std::vector<Row> joining_rows();
  void decode_on_device(const std::vector<Row>& joining);
  void append(Sequence& sequence, const std::optional<ScoredToken>& token);

  std::shared_ptr<Loaded> loaded_;  ///< Null if the weights are another's.
  int64_t model_vocab_, vocab_;
  bool is_recurrent_, shares_prefixes_;
  /// There is none for weights that are another's, since those may change.
  bool has_prefix_cache_ = false;
  StepSizes sizes_;
  StepRunner runner_;
  PagePool pool_;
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
