#include "model/head.h"
#include "ops/convert.h"
#include "ops/matmul.h"
#include "ops/row_copies.h"
#include "ops/scale_add.h"
#include "ops/softcap.h"

namespace kiln {
namespace {

float logit_cap(const Weights& w) { return static_cast<float>(w.config().logit_cap); }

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

/// The rows that the head works on. With shared prefixes, those are the first distinct tokens.
class HeadRows {
 public:
  HeadRows(Executor& executor, const Batch& batch, const Tensor& hidden, const Tensor& losses)
      : executor_(executor),
        sharing_(batch.sharing),
        hidden_(hidden),
        targets_(sharing_ ? sharing_.targets : batch.targets.flat()),
        in_rows_(losses),
        losses_(sharing_ ? executor.allocate({hidden.rows()}, DType::kF32) : losses.flat()) {
    if (sharing_) executor.fill_bytes(losses_, 0);
  }

  [[nodiscard]] int64_t size() const { return targets_.size(); }
  /// These rows' values of a (B, T) tensor.
  [[nodiscard]] Tensor own(const Tensor& plane) const {
    return sharing_.collect(executor_, plane.reshape({plane.size(), 1})).flat().slice(0, size());
  }

  /// Calls `run` with each chunk of rows, and the part of a HeadLoss that gives their losses.
  template <class Run>
  void forward(const Weights& w, int64_t chunk, const Run& run) const {
    for (int64_t first = 0; first < size(); first += chunk) {
      const int64_t count = std::min(chunk, size() - first);
      run(Span{first, count}, HeadLoss{.x = hidden_.matrix().slice(first, count),
                                       .weight = w.head.value,
                                       .targets = targets_.slice(first, count),
                                       .losses = losses_.slice(first, count),
                                       .vocab = w.config().vocab,
                                       .cap = logit_cap(w)});
    }
    if (sharing_)
      executor_.run(GatherRows{losses_.reshape({losses_.size(), 1}), sharing_.first_sources,
                               in_rows_.reshape({in_rows_.size(), 1})});
  }

  /// The same with a whole HeadLoss. Returns the gradient of the hidden states.
  template <class Run>
  [[nodiscard]] Tensor backward(const Weights& w, const Tensor& loss_weights, const Pass& pass,
                                int64_t chunk, const Run& run) const {
    Tensor dx = executor_.allocate(hidden_.shape(), hidden_.dtype());
    if (size() < dx.rows()) executor_.fill_bytes(dx.matrix().slice(size(), dx.rows() - size()), 0);
    // Chunks add up in fp32, so that a bf16 gradient is rounded once however many there are.
    const Tensor& grad = w.head_rows.grad ? w.head_rows.grad : w.head.grad;
    const bool widen = grad && chunk < size() && grad.dtype() != DType::kF32 && !pass.accumulate;
    const Tensor total = widen ? executor_.allocate(grad.shape(), DType::kF32) : grad;
    forward(w, chunk, [&](Span rows, HeadLoss op) {
      op.loss_weights = loss_weights.slice(rows.first, rows.count);
      op.dx = dx.matrix().slice(rows.first, rows.count);
      op.dweight = total;
      op.accumulate = pass.accumulate || rows.first > 0;
      if (w.head_rows.grad) op.selector = w.buffers.selector;
      run(rows, op);
    });
    if (widen) executor_.run(Convert{total, grad});
    return dx;
  }

 private:
  Executor& executor_;
  const PrefixSharing& sharing_;
  Tensor hidden_, targets_, in_rows_, losses_;
};

Tensor head_loss_backward(Executor& executor, const Weights& w, const HeadRows& rows,
                          const Tensor& loss_weights, const Pass& pass) {
  const Fp8Tensor in_fp8 = transposed_head(executor, w);
  // Each chunk reads and writes all of the weight's gradient, which takes many rows to repay. In
  // FP8 the logits' casts take as much memory again.
  const int64_t least_rows = w.head.grad ? 8192 : 0;
  const int64_t copies = in_fp8 ? 2 : 1;
  const int64_t chunk =
      head_chunk_rows(rows.size(), copies * w.head.value.rows(), least_rows / copies);
  return rows.backward(w, loss_weights, pass, chunk, [&](Span, const HeadLoss& op) {
    in_fp8 ? executor.run(Fp8HeadLoss{op, in_fp8.columns, in_fp8.scale}) : executor.run(op);
  });
}

/// A row has two fp32 logits and a gradient for each token.
int64_t divergence_chunk_rows(const Weights& w, const HeadRows& rows) {
  return head_chunk_rows(rows.size(), 5 * w.head.value.rows());
}

Divergence divergence_of(Executor& executor, const Teaching& teaching, Span rows,
                         const HeadLoss& op) {
  const Tensor logits = executor.allocate({rows.count, op.weight.rows()}, DType::kF32);
  executor.run(Matmul{op.x, op.weight, {}, logits});
  return {.logits = logits,
          .teacher_logits = logits_of(executor, teaching.weights,
                                      teaching.hidden.matrix().slice(rows.first, rows.count)),
          .targets = op.targets,
          .loss_weights = op.loss_weights,
          .losses = op.losses,
          .vocab = std::min(op.vocab, teaching.weights.config().vocab),
          .form = teaching.form,
          .cap = op.cap};
}

}  // namespace

Tensor capped_logits(Ops& op, const Weights& w, const MatmulInput& hidden, const Tensor& adapters) {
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

Tensor logits_of(Executor& executor, const Weights& w, const Tensor& hidden) {
  Ops op(executor, {});
  return capped_logits(op, w, hidden);
}

void head_losses(Executor& executor, const Weights& w, const Batch& batch, const Tensor& hidden,
                 const Tensor& losses) {
  const HeadRows rows(executor, batch, hidden, losses);
  // Each fp32 logit counts twice, so that evaluating takes no more memory than training.
  rows.forward(
      w, head_chunk_rows(rows.size(), 2 * w.head.value.rows()), [&](Span, const HeadLoss& op) {
        w.buffers.quantized_head ? executor.run(CrossEntropy{.logits = logits_of(executor, w, op.x),
                                                             .targets = op.targets,
                                                             .losses = op.losses,
                                                             .vocab = op.vocab})
                                 : executor.run(op);
      });
}

Tensor cross_entropy_backward(Executor& executor, const Weights& w, const Batch& batch,
                              const Tensor& hidden, const Tensor& losses, const Pass& pass) {
  const HeadRows rows(executor, batch, hidden, losses);
  return head_loss_backward(executor, w, rows, rows.own(batch.loss_weights), pass);
}

Tensor pair_loss_backward(Executor& executor, const Weights& w, const Batch& batch,
                          const Tensor& hidden, const Tensor& losses, const Pass& pass,
                          const PreferenceLoss& loss) {
  const HeadRows rows(executor, batch, hidden, losses);
  const auto weights_from_losses = [&] {
    const Tensor weights = executor.allocate(losses.shape(), DType::kF32);
    executor.run(PreferenceWeights{losses, batch.loss_weights, batch.pairs, weights, loss});
    return rows.own(weights);
  };
  if (w.head.grad || w.head_rows.grad) {
    head_losses(executor, w, batch, hidden, losses);
    return head_loss_backward(executor, w, rows, weights_from_losses(), pass);
  }
  // A frozen head runs once, with weights of 1, and its gradient gets the real ones afterwards.
  const Tensor ones = executor.allocate({rows.size()}, DType::kF32);
  executor.fill_bytes(ones, 0);
  executor.run(ScaleAdd{.x = ones, .y = ones, .offset = 1});
  Tensor dx = head_loss_backward(executor, w, rows, ones, pass);
  executor.run(ScaleRows{dx.matrix().slice(0, rows.size()), weights_from_losses()});
  return dx;
}

void divergence_losses(Executor& executor, const Weights& w, const Batch& batch,
                       const Tensor& hidden, const Tensor& losses, const Teaching& teaching) {
  const HeadRows rows(executor, batch, hidden, losses);
  rows.forward(w, divergence_chunk_rows(w, rows), [&](Span some, const HeadLoss& op) {
    executor.run(divergence_of(executor, teaching, some, op));
  });
}

Tensor divergence_backward(Executor& executor, const Weights& w, const Batch& batch,
                           const Tensor& hidden, const Tensor& losses, const Pass& pass,
                           const Teaching& teaching) {
  const HeadRows rows(executor, batch, hidden, losses);
  return rows.backward(w, rows.own(batch.loss_weights), pass, divergence_chunk_rows(w, rows),
                       [&](Span some, const HeadLoss& op) {
                         Divergence divergence = divergence_of(executor, teaching, some, op);
                         divergence.dlogits =
                             executor.allocate(divergence.logits.shape(), hidden.dtype());
                         executor.run(divergence);
                         head_backward(executor, op, divergence.dlogits);
                       });
}

}  // namespace kiln
