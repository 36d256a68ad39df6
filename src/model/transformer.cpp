#include "model/transformer.h"

#include <utility>

#include "model/one_kernel_decoder.h"
#include "ops/convert.h"
#include "ops/cross_entropy.h"
#include "ops/embedding.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

constexpr int64_t kEmbeddingSite = 0;
/// With so few rows, the kernels that only stream the weights are the faster ones.
constexpr int64_t kMostDecodedRows = 8;

Tensor embed(Ops& op, const Weights& w, const Batch& batch) {
  const Tensor& wte = w.wte.value;
  const Tensor y =
      op.allocate({batch.tokens.rows(), batch.tokens.cols(), wte.cols()}, w.buffers.dtype);
  op.run(Embedding{batch.tokens, wte, w.wpe.value, y, w.wpe.value ? batch.positions : Tensor()});
  return op.scale(y, w.embedding_scale);
}

float logit_scale(const Weights& w) { return static_cast<float>(1 / w.config().logit_divisor); }

/// From the embedding x to the final norm. `keep` is given what each block saved.
Normed run_blocks(Ops& op, const Weights& w, const Batch& batch, const KvCache& cache, Tensor x,
                  const std::function<void(const SavedBlock&)>& keep = {}) {
  Residual r{std::move(x)};
  for (const Block& block : w.blocks) {
    op.executor().enter_layer(block.layer);
    SavedBlock saved;
    r = block_forward(op, block, batch, cache.of(block), std::move(r), saved);
    if (keep) keep(saved);
  }
  op.executor().enter_layer(kNoLayer);
  return final_norm(op, w, r);
}

/// Runs on the side stream, so the result is ready after `join`.
Tensor sorted(Executor& executor, const Tensor& ids, int64_t end) {
  Tensor result = executor.allocate({2, ids.size()}, DType::kI32);
  executor.run_on_side_stream(SortTokens{ids, result, end});
  return result;
}

/// Each of LoRA's token rows gets the sum of dy over the places where its token stands.
void token_rows_backward(Executor& executor, const Weights& w, const Batch& batch, const Tensor& dy,
                         bool accumulate) {
  const Tensor& selector = w.buffers.selector;
  const Tensor one_hot = executor.allocate(dy.shape().with(-1, selector.cols()), selector.dtype());
  executor.run(Embedding{batch.tokens, selector, {}, one_hot});
  executor.run(MatmulWeightGrad{one_hot, dy, w.wte_rows.grad, accumulate || w.config().tied});
}

void embedding_backward(Executor& executor, const Weights& w, const Batch& batch,
                        const Activations& saved, const Tensor& dy, bool accumulate) {
  if (w.wte_rows.grad) token_rows_backward(executor, w, batch, dy, accumulate);
  // A table that is indexed by ids is only added to. If it is tied, the head has just overwritten
  // it.
  if (!accumulate && !w.config().tied) executor.fill_bytes(w.wte.grad, 0);
  if (saved.sorted_positions) {
    if (!accumulate) executor.fill_bytes(w.wpe.grad, 0);
    executor.run(EmbeddingBackward{batch.positions, saved.sorted_positions, dy, w.wpe.grad, {}});
  }
  const Tensor dwpe = saved.sorted_positions ? Tensor() : w.wpe.grad;
  if (w.wte.grad || dwpe)
    executor.run(
        EmbeddingBackward{batch.tokens, saved.sorted_tokens, dy, w.wte.grad, dwpe, accumulate});
}

/// The head's weight for its backward matmuls in FP8, or nothing if they stay as they are.
Fp8Tensor transposed_head(Executor& executor, const Weights& w) {
  // For a narrower head, casting the logits' gradient costs about what the matmuls save.
  constexpr int64_t kLeastChannels = 768;
  const Tensor& head = w.head.value;
  if (!w.buffers.fp8 || head.cols() < kLeastChannels || !executor.backend().info().has_fp8_head)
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
  if (w.wte.grad || w.wpe.grad)
    saved.sorted_tokens = sorted(executor, batch.tokens, w.config().vocab);
  if (w.wpe.grad && batch.positions)
    saved.sorted_positions = sorted(executor, batch.positions, w.config().context);
  Tensor x = op.dropout(embed(op, w, batch), kEmbeddingSite);
  saved.last = run_blocks(op, w, batch, {}, std::move(x), [&](const SavedBlock& s) {
    drop_activations(saved.blocks.emplace_back(s), level);
  });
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
                      .selector = w.head_rows.grad ? w.buffers.selector : Tensor()};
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
  for (int64_t layer = w.config().layers - 1; layer >= 0; --layer) {
    executor.enter_layer(layer);
    recompute(op, w.blocks[layer], batch, saved.blocks[layer]);
    d = block_backward(op, w.blocks[layer], batch, std::move(d), std::move(saved.blocks[layer]),
                       layer > 0 ? last_branch_of(w.blocks[layer - 1]) : BranchSource());
    if (on_complete) on_complete(Layout::kFirstBlock + layer);
  }
  executor.enter_layer(kNoLayer);
  executor.join();
  op.scale(d.skip, w.embedding_scale);
  embedding_backward(executor, w, batch, saved, op.dropout(d.skip, kEmbeddingSite),
                     pass.accumulate);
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
  return run_blocks(op, w, batch, {}, embed(op, w, batch)).y.plain;
}

Tensor logits_of(Executor& executor, const Weights& w, const Tensor& hidden) {
  Ops op(executor, {});
  return head_logits(op, hidden, w.head.value);
}

Tensor compute_losses(Executor& executor, const Weights& w, const Batch& batch) {
  Tensor losses = executor.allocate(batch.tokens.shape(), DType::kF32);
  const Tensor hidden = hidden_states(executor, w, batch).matrix();
  // Each fp32 logit counts twice, so that evaluating takes no more memory than training.
  const int64_t chunk = head_chunk_rows(hidden.rows(), 2 * w.head.value.rows());
  for (int64_t first = 0; first < hidden.rows(); first += chunk) {
    const int64_t count = std::min(chunk, hidden.rows() - first);
    executor.run(CrossEntropy{.logits = logits_of(executor, w, hidden.slice(first, count)),
                              .targets = batch.targets.flat().slice(first, count),
                              .losses = losses.flat().slice(first, count),
                              .vocab = w.config().vocab});
  }
  return losses;
}

void prefill(Executor& executor, const Weights& w, const Tensor& tokens, const KvCache& cache) {
  Ops op(executor, {});
  const Batch batch{tokens};
  run_blocks(op, w, batch, cache, embed(op, w, batch));
}

bool decodes_with_pages(const Config& config, int64_t sequences) {
  return sequences > 1 || !suits_one_kernel(config);
}

Tensor decode(Executor& executor, const Weights& w, const Batch& batch, const KvCache& cache) {
  const bool is_paged = static_cast<bool>(batch.page_tables);
  const Pass pass{.decoding = !is_paged || batch.tokens.rows() <= kMostDecodedRows,
                  .one_per_sequence = is_paged};
  Ops op(executor, pass);
  const Tensor x = embed(op, w, batch);
  const auto logits_by = [&](Ops& ops) {
    return head_logits(ops, run_blocks(ops, w, batch, cache, x).y, w.head.value);
  };
  return pass.decoding && suits_one_kernel(w.config())
             ? decode_in_one_kernel(op, batch, x, logits_by)
             : logits_by(op);
}

Tensor extend_sequences(Executor& executor, const Weights& w, const Batch& batch,
                        const KvCache& cache, const Tensor& wanted) {
  const int64_t rows = batch.tokens.rows();
  const bool decoding = rows <= kMostDecodedRows && wanted.size() == rows;
  Ops op(executor, {.decoding = decoding});
  const MatmulInput hidden = run_blocks(op, w, batch, cache, embed(op, w, batch)).y;
  if (decoding) return head_logits(op, hidden, w.head.value);
  if (!wanted) return {};
  const Tensor chosen =
      executor.allocate({1, wanted.size(), hidden.plain.cols()}, hidden.plain.dtype());
  executor.run(Embedding{wanted, hidden.plain.matrix(), {}, chosen});
  return head_logits(op, chosen, w.head.value);
}

}  // namespace kiln
