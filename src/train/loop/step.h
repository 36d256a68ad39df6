#pragma once

#include "distributed/process_group.h"
#include "model/transformer.h"
#include "ops/outlier_check.h"
#include "optim/late_update.h"
#include "train/task/batch_source.h"
#include "train/task/objective.h"

namespace kiln {

/// What a step keeps in host memory. None of it changes a bit of the result.
struct Offload {
  bool activations = false;  ///< The blocks' inputs. It needs Recompute::kBlock.
  bool optimizer = false;    ///< The moments and any master weights.
  /// The blocks' matrices, if they are not sharded. If they train, that needs `optimizer` and a
  /// single rank, and their gradients go too.
  bool weights = false;
  /// Weights that AdamW trains there get a LateUpdate, which takes room for two blocks' state.
  bool late_update = false;

  [[nodiscard]] std::vector<std::string_view> names() const;
};

struct StepSettings {
  int64_t batch = 1;  ///< Rows in a micro-batch.
  int64_t seq = 1;
  int64_t micro_batches = 1;  ///< Of all ranks together, and at least one for each.
  bool packed = false;        ///< Rows hold several sequences, so batches say where those begin.
  float dropout = 0;
  Recompute recompute = Recompute::kNone;
  AdamWSettings adamw{};
  std::optional<MuonSettings> muon{};  ///< For the blocks' matrices, in AdamW's place.
  RateFactors rate_factors{};
  OutlierLimits outliers{};
  uint64_t seed = 0;
  bool graph = true;
  bool fp32_norms = true;  ///< See OptimizerSettings.
  DType optimizer_state = DType::kF32;
  TrainableFilter trains = all_trainable;
  std::shared_ptr<const Objective> objective = mean_cross_entropy();
  std::optional<double> balance_weight{};  ///< In the place of the config's.
  /// The ranks over which the blocks' matrices are spread, if there are several.
  distributed::ProcessGroup shards{};
  Offload offload{};

  [[nodiscard]] bool streams_weights() const { return is_sharded() || offload.weights; }
  [[nodiscard]] bool is_sharded() const { return shards.ranks() > 1; }
  [[nodiscard]] int64_t rows() const { return batch * micro_batches; }
  [[nodiscard]] int64_t tokens() const { return rows() * seq; }
};

/// What a step leaves for the host, besides its losses.
struct StepStats {
  float grad_norm, loss_z, norm_z;
  float checked_norm;  ///< The norm again, or NaN if the step was skipped.
};

/// All that lives on the device from step to step, and the step itself.
struct TrainingState {
  /// Only allocates.
  TrainingState(const Compute& compute, const Executor& executor, const Config& config,
                StepSettings step_settings);

  /// One whole step, on `input`.
  void step(Executor& executor) const;
  /// A part of a step, on any micro-batch. Its losses and its experts' load take the place of this
  /// rank's first one's. The `last` part goes on to the update.
  void run_part(Executor& executor, const Batch& batch, bool first, bool last) const;
  /// Hands the optimizer's weights to the model, on every rank.
  void publish_weights(Executor& executor) const;
  /// Whether steps run as a `VaryingStep`. Dropout gives each copy of a prompt a mask of its own,
  /// and sharded ranks must all make the same passes.
  [[nodiscard]] bool varies() const {
    return settings.packed && settings.objective->shares_prefixes() && settings.dropout == 0 &&
           weights.config().lora.dropout == 0 && !settings.is_sharded();
  }
  /// Runs each kind of op in a step, unless it varies, but changes no weight. It involves the other
  /// ranks only if it is sharded.
  void warm_up(Executor& executor) const;
  /// Finds FP8's scales from each rank's first micro-batch.
  void calibrate(Executor& executor) const;

  [[nodiscard]] BatchShare batch_share() const {
    return {settings.rows(),
            settings.seq,
            settings.seed,
            {own_batches.first * settings.batch, own_batches.count * settings.batch}};
  }

  StepSettings settings;
  ParameterTable table;  ///< The optimizer's. That of `weights` differs if they are streamed.
  StepClock clock;
  Span own_batches;     ///< This rank's micro-batches.
  Counts rank_batches;  ///< Each rank's number of micro-batches.
  Optimizer optimizer;
  std::unique_ptr<LateUpdate> late_update;  ///< If there is one, it must be told of each step.
  Weights weights;
  Tensor windows, window_count;  ///< The outlier check's recent losses and gradient norms.
  Tensor stats;                  ///< A StepStats.
  Tensor input;                  ///< The whole step's Batch, as planes.
  Tensor part;    ///< If steps vary: one micro-batch's planes, and then those of its PrefixSharing.
  Tensor losses;  ///< (rows, seq)
  Tensor own_losses;
  std::optional<ActivationStash> stash;
  Tensor expert_loads, own_expert_loads;  ///< Each micro-batch's, if the model has experts.

 private:
  /// Fills `whole`, whose first axis follows the micro-batches, from each rank's `own` part.
  void all_gather(const Executor& executor, const Tensor& own, const Tensor& whole) const;

  /// One of this rank's, in `input`.
  [[nodiscard]] Batch micro_batch(int64_t index) const;
  /// Runs `compute`, which is compute_gradients or calibrate_fp8, in the place of one of this
  /// rank's micro-batches.
  template <class Function>
  void run_micro_batch(Executor& executor, const Batch& batch, int64_t index, bool accumulate,
                       const Function& compute, const RegionListener& on_complete = {}) const;
  /// Runs a micro-batch in that way, and after the last the update.
  void advance(Executor& executor, const Batch& batch, int64_t index, bool first, bool last) const;
  void update(Executor& executor) const;
};

}  // namespace kiln
