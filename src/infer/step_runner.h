#pragma once

#include <compare>
#include <map>
#include <span>

#include "infer/logit_rules.h"
#include "infer/page_pool.h"
#include "model/kv_cache.h"

namespace kiln {

/// The most that a generator's steps hold.
struct StepSizes {
  int64_t sequences = 1;
  int64_t step_tokens = 1;  ///< The tokens that one step reads.
  int64_t step_logits = 1;  ///< The tokens of a step whose logits go to the host.
  int64_t longest = 1;      ///< The tokens of one sequence.
  int64_t pages = 1;
  /// The decoding steps that run before the host reads their tokens. At most `kPageTokens`.
  int64_t burst = 1;
  bool graph = true;
  int64_t snapshots = 0;  ///< Further slots for recurrent states, after those of the sequences.
  bool fp8_cache = false;
};

/// A copy on the device, or nothing for no ids. Zeros fill up the shape.
[[nodiscard]] Tensor upload_ids(Executor& executor, std::span<const int32_t> ids,
                                const Shape& shape);

/// The device's side of generation: the cache, and the steps that fill it.
class StepRunner {
 public:
  /// Where the rows that only fill up a recorded step have their recurrent states. A sequence has
  /// one of the `sequences` slots after it.
  static constexpr int32_t kSpareSlot = 0;

  /// A token, and where the cache holds its sequence.
  struct Row {
    int32_t token;
    int64_t position;
    std::span<const int32_t> pages;
    int32_t slot;
    int32_t adapter = 0;
  };
  /// The last token of a sequence that is to go on, with a draw for each step.
  struct Decoded {
    Row row;
    RowSampling sampling;
    std::vector<float> draws;
    int32_t rules_slot = -1;  ///< Its slot in `rules`, or none.
    Penalties penalties{};
    std::optional<int64_t> logprobs{};  ///< As in CompletionRequest.
  };

  /// A recorded step's sizes, and the ops that it has.
  struct Key {
    int64_t rows;
    int64_t table_width;  ///< The pages that each row's table has room for.
    int64_t prompt_rows;
    bool has_rules = false;   ///< Some row has rules for its logits.
    bool has_scores = false;  ///< Some row wants log-probabilities.
    bool has_adapters = false;
    auto operator<=>(const Key&) const = default;
  };
  /// Graphs, which a later runner of the same weights and sizes can use if it gets the same memory.
  struct Recordings {
    const void* place = nullptr;
    std::map<Key, Replay> steps{};
  };

  /// Ids from `vocab` on are never drawn. A dry run also takes the memory that the steps will need.
  StepRunner(Executor& executor, const Weights& weights, const StepSizes& sizes, int64_t vocab,
             std::shared_ptr<Recordings> kept = {});
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;

  /// Adds the rows to the cache. Returns host logits for those that `wanted` lists.
  Tensor read(const std::vector<Row>& rows, const std::vector<int32_t>& wanted);

  [[nodiscard]] LogitRules& rules() { return rules_; }
  void copy_states(int32_t from, int32_t to) const {
    cache_.copy_states(executor_, weights_, from, to);
  }

  /// The most tokens that `prefill` takes, or 0.
  [[nodiscard]] int64_t prefill_limit() const;
  /// Reads the start of the only sequence with training's attention, which is the faster one.
  void prefill(std::span<const int32_t> tokens);

  /// The most tokens of prompts that a decoding step can read beside its own.
  static constexpr int64_t kMostPromptRows = 256;
  /// Takes `steps` steps that pick their tokens on the device, and returns each row's. The first
  /// step also adds `prompt_rows` to the cache, so `rows` may follow on from those, unless the
  /// model is recurrent.
  [[nodiscard]] std::vector<std::vector<ScoredToken>> decode(const std::vector<Decoded>& rows,
                                                             const std::vector<Row>& prompt_rows,
                                                             int64_t steps);

  /// The time so far for tuning and recording steps, which happens once for each size.
  [[nodiscard]] double setup_seconds() const { return setup_seconds_; }

 private:
  struct Inputs;

  [[nodiscard]] bool on_gpu() const { return executor_.backend().info().is_gpu; }
  [[nodiscard]] Key key_for(int64_t rows, int64_t tokens, int64_t prompt_rows = 0) const;
  [[nodiscard]] Key largest_key() const;
  [[nodiscard]] int64_t most_scratch_bytes() const;
  void decode_once(Executor& executor, const Key& key) const;
  Replay step_for(const Key& key, const Tensor& staged);
  void stage(const Key& key, const std::vector<Decoded>& rows, const std::vector<Row>& prompt_rows,
             int64_t steps) const;
  [[nodiscard]] int64_t place_in_ring(int64_t row, int64_t position) const {
    return row * sizes_.burst + position % sizes_.burst;
  }

  Executor& executor_;
  const Weights& weights_;
  StepSizes sizes_;
  int64_t vocab_;
  KvCache cache_;  ///< It has one more page, for the rows that only fill up a recorded step.
  LogitRules rules_;
  Tensor inputs_, history_, logprobs_, scored_ids_, staging_;
  std::shared_ptr<Recordings> recordings_;
  double setup_seconds_ = 0;
};

}  // namespace kiln
