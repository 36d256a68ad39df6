#pragma once

#include "model/transformer.h"
#include "optim/zero_partition.h"

namespace kiln {

struct StepSettings {
  int64_t batch = 1;  ///< Rows in a micro-batch.
  int64_t seq = 1;
  int64_t micro_batches = 1;  ///< Of all ranks together, and at least one for each.
  float dropout = 0;
  Recompute recompute = Recompute::kNone;
  AdamWSettings adamw{};
  std::optional<MuonSettings> muon{};  ///< For the blocks' matrices, in AdamW's place.
  OutlierLimits outliers{};
  uint64_t seed = 0;
  bool graph = true;
  bool fp32_norms = true;  ///< Otherwise LayerNorm uses the rounded weights, like the other layers.

  [[nodiscard]] int64_t rows() const { return batch * micro_batches; }
  [[nodiscard]] int64_t tokens() const { return rows() * seq; }
};

/// All that lives on the device from step to step, and the step itself.
struct TrainingState {
  /// Only allocates.
  TrainingState(const Compute& compute, const Executor& executor, const Config& config,
                const StepSettings& step_settings);

  /// One whole step, on `rows`.
  void step(Ops& op) const;
  /// Runs each kind of op in a step, but changes no weight and involves no other rank.
  void rehearse(Ops& op) const;
  /// Finds FP8's scales from the first micro-batch.
  void calibrate(Ops& op) const;
  /// Hands the weights that this rank updates to the model, on every rank.
  void publish(Ops& op) const;

  StepSettings settings;
  StepClock clock;
  Span own_batches;  ///< This rank's micro-batches.
  Counts rank_tokens;
  Weights weights;  ///< In the working precision.
  Weights grads;
  ZeroPartition shards;
  // In the shards' own layout. In an fp32 run there is no `rounded`, and v ends where Muon begins.
  Tensor own_grads, rounded, master, m, v, decays;
  Tensor fp32_vectors;   ///< LayerNorm's parameters, unless the run is in fp32.
  Scales fp8;            ///< Empty unless the run is in FP8.
  Tensor windows, seen;  ///< Screen's.
  Tensor verdict;        ///< The gradient's norm, then what Screen makes of it: z and `admitted`.
  Tensor rows;           ///< (2, rows, seq): tokens, then targets.
  Tensor losses;         ///< (rows, seq)
  Tensor own_losses;

 private:
  /// `index` counts this rank's micro-batches.
  void add_gradients(Ops& op, int64_t index, GradientSettings how = {}) const;
  void run_muon(Ops& op, const Tensor& norm) const;
  void update(Ops& op) const;
};

}  // namespace kiln
