#include "train/step.h"

namespace kiln {

TrainingState::TrainingState(const Executor& executor, const Config& config, DType dtype,
                             const StepSettings& step_settings)
    : settings(step_settings),
      clock{settings.seed},
      weights(allocate_flat(executor, config, dtype)),
      // A bf16 gradient is rounded once. A sum over micro-batches would be rounded each time.
      grads(allocate_flat(executor, config, settings.micro_batches > 1 ? DType::kF32 : dtype)),
      master(dtype == DType::kF32 ? weights.flat
                                  : executor.allocate(weights.flat.shape(), DType::kF32)),
      m(executor.allocate(master.shape(), DType::kF32)),
      v(executor.allocate(master.shape(), DType::kF32)),
      decays(executor.allocate({master.size() / kParameterGranule}, DType::kU8)),
      windows(executor.allocate({2, kScreenWindow}, DType::kF32)),
      seen(executor.allocate({1}, DType::kI32)),
      verdict(executor.allocate({4}, DType::kF32)),
      rows(executor.allocate({2, settings.rows(), settings.seq}, DType::kI32)),
      losses(executor.allocate({settings.rows(), settings.seq}, DType::kF32)) {
  weights.use_norms_of({config, master});
}

void TrainingState::accumulate_gradients(Ops& op, int64_t micro_batches) const {
  for (int64_t micro = 0; micro < micro_batches; ++micro) {
    const int64_t first = micro * settings.batch;
    const Batch batch{rows.matrix().slice(first, settings.batch),
                      rows.matrix().slice(settings.rows() + first, settings.batch),
                      losses.slice(first, settings.batch)};
    const Pass pass{.accumulate = micro > 0,
                    .dropout = settings.dropout,
                    .clock = &clock,
                    .micro_batch = micro};
    compute_gradients(op, weights, grads, batch,
                      {pass, 1 / static_cast<float>(settings.tokens()), settings.recompute});
  }
}

void TrainingState::update(Ops& op) const {
  const Tensor rounded = weights.flat.dtype() == DType::kF32 ? Tensor() : weights.flat;
  const Tensor norm = verdict.slice(0, 1);
  const Tensor admitted = verdict.slice(3, 1);
  op.run(GlobalNorm{grads.flat, norm});
  op.run(Screen{losses, norm, windows, seen, verdict.slice(1, 2), admitted, settings.outliers});
  op.run(AdamW{grads.flat, admitted, decays, m, v, master, rounded, settings.adamw, &clock});
}

}  // namespace kiln
