#include "model/transformer.h"

#include <utility>

#include "model/expert_load.h"
#include "model/one_kernel_decoder.h"
#include "ops/convert.h"
#include "ops/cross_entropy.h"
#include "ops/embedding.h"
#include "ops/softcap.h"

namespace kiln {
namespace {

/// With so few rows, the kernels that only stream the weights are the faster ones.
constexpr int64_t kMostDecodedRows = 8;

float logit_cap(const Weights& w) { return static_cast<float>(w.config().logit_cap); }
float logit_scale(const Weights& w) { return static_cast<float>(1 / w.config().logit_divisor); }

/// From the embedding x to the final norm. `keep` is given what each block saved.
Normed run_blocks(Ops& op, const Weights& w, const Batch& batch, const KvCache& cache,
                  SharedTensors& shared, Tensor x,
                  const std::function<void(const SavedBlock&)>& keep = {}) {
  Residual r{std::move(x)};
  for (const Block& block : w.blocks) {
    op.executor().enter_layer(block.layer);
    SavedBlock saved;
    r = block_forward(op, block, batch, cache.of(block), shared, std::move(r), saved);
    if (keep) keep(saved);
  }
  op.executor().enter_layer(kNoLayer);
  return final_norm(op, w, r);
}

/// From the tokens to the final norm, for a pass that keeps nothing.
MatmulInput run_model(Ops& op, const Weights& w, const Batch& batch, const KvCache& cache) {
  SharedTensors shared;
  SavedEmbeddings unused;
  Tensor x = embed(op, w, batch, shared, unused);
  return run_blocks(op, w, batch, cache, shared, std::move(x)).y;
}

/// `adapters` are those of `hidden`'s rows.
Tensor capped_logits(Ops& op, const Weights& w, const MatmulInput& hidden,
                     const Tensor& adapters = {}) {
  // Only the CPU has a quantised head, and its working precision is the logits' own.
  MatmulInput x = hidden;
  const QuantizedMatrix& quantized = w.buffers.quantized_head;
  Tensor logits = quantized ? linear(op, x, {.matrix = {.quantized = quantized}, .is_base = true})
                            : head_logits(op, hidden, w.head.value);
  if (const AdapterBank& bank = w.buffers.bank; adapters && bank.tokens)
    op.run(PlaceOwnLogits{adapters, bank.tokens, head_logits(op, hidden, bank.head), logits});
  if (logit_cap(w) > 0) op.run(Softcap{logits, logit_cap(w)});
  return logits;
}

/// The head's weight for its backward matmuls in FP8, or nothing if they stay as they are.
Fp8Tensor transposed_head(Executor& executor, const Weights& w) {
  // For a narrower head, casting the logits' gradient costs about what the matmuls save.
  constexpr int64_t kLeastChannels = 768;
  const Tensor& head = w.head.value;
  if (!w.buffers.fp8 || head.cols() < kLeastChannels || logit_cap(w) > 0 ||
      !executor.backend().info().has_fp8_head)
    return {};
  const Fp8Tensor cast{{},
                       executor.allocate({head.cols(), head.rows()}, DType::kE4M3),
                       executor.allocate({1, kScaleFloats}, DType::kF32),
                       executor.allocate({1}, DType::kF32),
                       false};
  cast_with_own_scale(executor, head, cast);
  return cast;
}

}  // namespace

Normed final_norm(Ops& op, const Weights& w, const Residual& r) {
  if (logit_scale(w) == 1) return add_norm(op, r, w.final_norm);
  // Scaling the head's input scales the logits, and takes far less work.
  Normed n = add_norm_now(op, r, w.final_norm);
  op.scale(n.y.plain, logit_scale(w));
  return n;
}

Activations forward(Executor& executor, const Weights& w, const Batch& batch, Pass pass,
                    Recompute level) {
  pass.training = true;
  Ops op(executor, pass);
  Activations saved;
  Tensor x = embed(op, w, batch, saved.shared, saved.embeddings);
  RouteTally tally(op, w.config(), batch);
  saved.last = run_blocks(op, w, batch, {}, saved.shared, std::move(x), [&](const SavedBlock& s) {
    tally.add(s.mixture.routes);
    drop_activations(saved.blocks.emplace_back(s), level);
  });
  saved.shared.balance = tally.balance();
  return saved;
}

Tensor cross_entropy_backward(Executor& executor, const Weights& w, const Batch& batch,
                              const Tensor& hidden, const Tensor& losses, const Pass& pass) {
  const Fp8Tensor in_fp8 = transposed_head(executor, w);
  // Each chunk reads and writes all of the weight's gradient, which takes many rows to repay. In
  // FP8 the logits' casts take as much memory again.
  const int64_t least_rows = w.head.grad ? 8192 : 0;
  const int64_t copies = in_fp8 ? 2 : 1;
  const int64_t chunk =
      head_chunk_rows(hidden.rows(), copies * w.head.value.rows(), least_rows / copies);
  Tensor dx = executor.allocate(hidden.shape(), hidden.dtype());
  // Chunks add up in fp32, so that a bf16 gradient is rounded once however many there are.
  const Tensor& grad = w.head_rows.grad ? w.head_rows.grad : w.head.grad;
  const bool widen =
      grad && chunk < hidden.rows() && grad.dtype() != DType::kF32 && !pass.accumulate;
  const Tensor total = widen ? executor.allocate(grad.shape(), DType::kF32) : grad;
  for (int64_t first = 0; first < hidden.rows(); first += chunk) {
    const int64_t count = std::min(chunk, hidden.rows() - first);
    const HeadLoss op{.x = hidden.matrix().slice(first, count),
                      .weight = w.head.value,
                      .targets = batch.targets.flat().slice(first, count),
                      .loss_weights = batch.loss_weights.flat().slice(first, count),
                      .losses = losses.flat().slice(first, count),
                      .dx = dx.matrix().slice(first, count),
                      .dweight = total,
                      .vocab = w.config().vocab,
                      .accumulate = pass.accumulate || first > 0,
                      .selector = w.head_rows.grad ? w.buffers.selector : Tensor(),
                      .cap = logit_cap(w)};
    in_fp8 ? executor.run(Fp8HeadLoss{op, in_fp8.columns, in_fp8.scale}) : executor.run(op);
  }
  if (widen) executor.run(Convert{total, grad});
  return dx;
}

void backward(Executor& executor, const Weights& w, const Batch& batch, Pass pass,
              Activations saved, Tensor dhidden, const RegionListener& on_complete) {
  pass.training = true;
  Ops op(executor, pass);
  if (on_complete) on_complete(Layout::kHead);
  op.scale(dhidden, logit_scale(w));
  Residual d{{}, std::move(dhidden)};
  d = add_norm_backward(op, d, std::exchange(saved.last, {}), w.final_norm,
                        last_branch_of(w.blocks.back()));
  SharedTensors& shared = saved.shared;
  if (shared.layer_inputs) shared.dlayer_inputs = op.like(shared.layer_inputs);
  for (int64_t layer = w.config().layers - 1; layer >= 0; --layer) {
    executor.enter_layer(layer);
    recompute(op, w.blocks[layer], batch, shared, saved.blocks[layer]);
    d = block_backward(op, w.blocks[layer], batch, shared, std::move(d),
                       std::move(saved.blocks[layer]),
                       layer > 0 ? last_branch_of(w.blocks[layer - 1]) : BranchSource());
    if (on_complete) on_complete(Layout::kFirstBlock + layer);
  }
  executor.enter_layer(kNoLayer);
  executor.join();
  embed_backward(op, w, batch, shared, saved.embeddings, d.skip);
}

void compute_gradients(Executor& executor, const Weights& w, const Batch& batch,
                       const Tensor& losses, const GradientSettings& settings) {
  Activations saved = forward(executor, w, batch, settings.pass, settings.recompute);
  Tensor dhidden = settings.loss(executor, w, batch, saved.hidden(), losses, settings.pass);
  backward(executor, w, batch, settings.pass, std::move(saved), std::move(dhidden),
           settings.on_complete);
}

void calibrate_fp8(Executor& executor, const Weights& w, const Batch& batch, const Tensor& losses,
                   GradientSettings settings) {
  const Fp8State& fp8 = w.buffers.fp8;
  executor.fill_bytes(fp8.amax, 0);
  executor.run(Fp8Rescale{fp8.amax, fp8.scales});
  settings.pass.calibrating = true;
  compute_gradients(executor, w, batch, losses, settings);
}

Tensor hidden_states(Executor& executor, const Weights& w, const Batch& batch) {
  Ops op(executor, {});
  return run_model(op, w, batch, {}).plain;
}

Tensor logits_of(Executor& executor, const Weights& w, const Tensor& hidden) {
  Ops op(executor, {});
  return capped_logits(op, w, hidden);
}

void head_losses(Executor& executor, const Weights& w, const Tensor& hidden_states,
                 const Tensor& targets, const Tensor& losses) {
  const Tensor hidden = hidden_states.matrix();
  // Each fp32 logit counts twice, so that evaluating takes no more memory than training.
  const int64_t chunk = head_chunk_rows(hidden.rows(), 2 * w.head.value.rows());
  for (int64_t first = 0; first < hidden.rows(); first += chunk) {
    const int64_t count = std::min(chunk, hidden.rows() - first);
    executor.run(CrossEntropy{.logits = logits_of(executor, w, hidden.slice(first, count)),
                              .targets = targets.flat().slice(first, count),
                              .losses = losses.flat().slice(first, count),
                              .vocab = w.config().vocab});
  }
}

Tensor compute_losses(Executor& executor, const Weights& w, const Batch& batch) {
  Tensor losses = executor.allocate(batch.tokens.shape(), DType::kF32);
  head_losses(executor, w, hidden_states(executor, w, batch), batch.targets, losses);
  return losses;
}

void prefill(Executor& executor, const Weights& w, const Tensor& tokens, const KvCache& cache) {
  Ops op(executor, {});
  run_model(op, w, {tokens}, cache);
}

bool decodes_with_pages(const Config& config, int64_t sequences) {
  return sequences > 1 || !suits_one_kernel(config);
}

Tensor decode(Executor& executor, const Weights& w, const Batch& batch, const KvCache& cache) {
  const bool is_paged = static_cast<bool>(batch.page_tables);
  const Pass pass{
      .decoding = !is_paged || (batch.tokens.rows() <= kMostDecodedRows && !batch.adapters),
      .one_per_sequence = is_paged,
      .adapters = batch.adapters};
  Ops op(executor, pass);
  SharedTensors shared;
  SavedEmbeddings unused;
  const Tensor x = embed(op, w, batch, shared, unused);
  const auto logits_by = [&](Ops& ops) {
    return capped_logits(ops, w, run_blocks(ops, w, batch, cache, shared, x).y, batch.adapters);
  };
  return pass.decoding && suits_one_kernel(w.config())
             ? decode_in_one_kernel(op, batch, x, logits_by)
             : logits_by(op);
}

Tensor extend_sequences(Executor& executor, const Weights& w, const Batch& batch,
                        const KvCache& cache, const WantedRows& wanted) {
  const int64_t rows = batch.tokens.rows();
  const bool decoding = rows <= kMostDecodedRows && wanted.rows.size() == rows && !batch.adapters;
  Ops op(executor, {.decoding = decoding, .adapters = batch.adapters});
  const MatmulInput hidden = run_model(op, w, batch, cache);
  if (decoding) return capped_logits(op, w, hidden);
  if (!wanted.rows) return {};
  const Tensor chosen =
      executor.allocate({1, wanted.rows.size(), hidden.plain.cols()}, hidden.plain.dtype());
  executor.run(Embedding{wanted.rows, hidden.plain.matrix(), {}, chosen});
  return capped_logits(op, w, chosen, wanted.adapters);
}

}  // namespace kiln
