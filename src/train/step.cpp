#include "train/step.h"

#include "core/check.h"

namespace kiln {
namespace {

/// What is left of an FP8 peak after a step. It halves in 14.
constexpr float kPeakKept = 0.95F;

Tensor part_of(const Tensor& tensor, Span span) {
  return tensor && span.count > 0 ? tensor.slice(span.first, span.count) : Tensor();
}

void clear(const Ops& op, const Tensor& tensor, uint8_t byte = 0) {
  if (tensor && !op.options().dry) op.backend().fill_bytes(tensor, byte);
}

}  // namespace

TrainingState::TrainingState(const Compute& compute, const Executor& executor, const Config& config,
                             const StepSettings& step_settings)
    : settings(step_settings),
      clock{settings.seed},
      own_batches(share_of(settings.micro_batches, compute.rank(), compute.ranks())),
      weights(allocate_flat(executor, config, compute.dtype)),
      // A bf16 gradient is rounded once. A sum over micro-batches would be rounded each time.
      grads(allocate_flat(executor, config,
                          settings.micro_batches > compute.ranks() ? DType::kF32 : compute.dtype)),
      shards(compute, weights, settings.muon.has_value()) {
  if (settings.micro_batches < compute.ranks())
    fail("a step has {} micro-batches for {} ranks", settings.micro_batches, compute.ranks());
  for (int rank = 0; rank < compute.ranks(); ++rank) {
    rank_tokens.push_back(share_of(settings.micro_batches, rank, compute.ranks()).count *
                          settings.batch * settings.seq);
  }
  const auto floats = [&](const Shape& shape) { return executor.allocate(shape, DType::kF32); };
  const auto own_part = [&](const Tensor& whole, const Shape& shape) {
    return shards.alone() ? whole : executor.allocate(shape, whole.dtype());
  };
  const Shape own{shards.size()};
  own_grads = own_part(grads.flat, own);
  if (compute.dtype == DType::kF32) {
    master = own_part(weights.flat, own);
  } else {
    rounded = own_part(weights.flat, own);
    master = floats(own);
    fp32_vectors = shards.alone() && settings.fp32_norms ? part_of(master, weights.vectors)
                                                         : floats({weights.vectors.count});
    weights = {config, weights.flat, fp32_vectors};
  }
  m = floats(own);
  v = floats({settings.muon ? std::max(shards.matrices().first, kParameterGranule) : own.size()});
  decays = executor.allocate({v.size() / kParameterGranule}, DType::kU8);
  if (compute.fp8) {
    fp8 = allocate_scales(executor, config);
    weights.use_scales(fp8);
    grads.use_scales(fp8);
  }
  windows = floats({2, kOutlierWindow});
  seen = executor.allocate({1}, DType::kI32);
  verdict = floats({4});
  rows = executor.allocate({2, settings.rows(), settings.seq}, DType::kI32);
  losses = floats({settings.rows(), settings.seq});
  own_losses = own_part(losses, {own_batches.count * settings.batch, settings.seq});
}

void TrainingState::add_gradients(Ops& op, int64_t index, GradientSettings how) const {
  const int64_t micro = own_batches.first + index;
  const int64_t first = micro * settings.batch;
  const Batch batch{rows.matrix().slice(first, settings.batch),
                    rows.matrix().slice(settings.rows() + first, settings.batch),
                    own_losses.slice(index * settings.batch, settings.batch)};
  how.pass.accumulate = index > 0;
  how.pass.dropout = settings.dropout;
  how.pass.clock = &clock;
  how.pass.micro_batch = micro;
  how.loss_scale = 1 / static_cast<float>(settings.tokens());
  how.recompute = settings.recompute;
  compute_gradients(op, weights, grads, batch, how);
}

void TrainingState::step(Ops& op) const {
  clear(op, fp8.seen);
  // The first micro-batch overwrites gradients and the second adds to them. Later ones are alike.
  const int64_t count =
      op.options().dry ? std::min<int64_t>(own_batches.count, 2) : own_batches.count;
  for (int64_t index = 0; index + 1 < count; ++index) add_gradients(op, index);
  const auto reduce = [&](int64_t layer) { shards.reduce_block(op, layer, grads.flat, own_grads); };
  add_gradients(op, count - 1, {.pass = {}, .after_block = reduce});
  shards.reduce_rest(op, grads.flat, own_grads);
  update(op);
  publish(op);
  if (fp8) op.run(Fp8Rescale{shards.stack(op, fp8.seen), fp8.scales, kPeakKept});
}

void TrainingState::rehearse(Ops& op) const {
  for (int64_t index = 0; index < std::min<int64_t>(own_batches.count, 2); ++index)
    add_gradients(op, index);
  const Tensor not_a_number = verdict.slice(0, 1);
  clear(op, not_a_number, 0xff);
  run_muon(op, not_a_number);
}

void TrainingState::calibrate(Ops& op) const {
  clear(op, fp8.seen);
  op.run(Fp8Rescale{fp8.seen, fp8.scales});
  add_gradients(op, 0, {.pass = {.calibrating = true}});
  op.run(Fp8Rescale{shards.stack(op, fp8.seen), fp8.scales});
}

void TrainingState::update(Ops& op) const {
  const Tensor norm = verdict.slice(0, 1);
  const Tensor admitted = verdict.slice(3, 1);
  op.run(GlobalNorm{own_grads, norm});
  if (!shards.alone()) op.run(GlobalNorm{shards.stack(op, norm), norm});
  shards.join(op, own_losses.flat(), losses.flat(), rank_tokens);
  op.run(
      OutlierCheck{losses, norm, windows, seen, verdict.slice(1, 2), admitted, settings.outliers});
  if (const Span all{0, settings.muon ? shards.matrices().first : v.size()}; all.count > 0) {
    op.run(AdamW{part_of(own_grads, all), admitted, decays, part_of(m, all), v,
                 part_of(master, all), part_of(rounded, all), settings.adamw, &clock});
  }
  run_muon(op, admitted);
}

void TrainingState::run_muon(Ops& op, const Tensor& norm) const {
  if (!settings.muon || shards.matrices().count == 0) return;
  const int64_t block = weights.matrices.count / weights.config.layers;
  const auto by_layer = [&](const Tensor& own) {
    const Tensor part = part_of(own, shards.matrices());
    return part ? part.reshape({part.size() / block, block}) : part;
  };
  for (const Parameter& parameter : weights.parameters) {
    const int64_t offset = parameter.offset - weights.matrices.first;
    if (offset < 0 || offset >= block) continue;  // The first block's matrices stand for all.
    op.run(Muon{by_layer(own_grads), norm, by_layer(m), by_layer(master), by_layer(rounded), offset,
                parameter.tensor.rows(), parameter.tensor.cols(), *settings.muon, settings.adamw,
                &clock});
  }
}

void TrainingState::publish(Ops& op) const {
  shards.gather(op, rounded ? rounded : master, weights.flat);
  if (!rounded) return;
  if (settings.fp32_norms) {
    shards.gather_vectors(op, master, fp32_vectors);
  } else {
    op.run(Convert{part_of(weights.flat, weights.vectors), fp32_vectors});
  }
}

}  // namespace kiln
