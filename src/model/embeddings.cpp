#include "model/embeddings.h"
#include "ops/embedding.h"
#include "ops/matmul.h"
#include "ops/scale_add.h"

namespace kiln {
namespace {

constexpr int64_t kEmbeddingSite = 0;

/// Runs on the side stream, so the result is ready after `join`.
Tensor sorted(Executor& executor, const Tensor& ids, int64_t end) {
  Tensor result = executor.allocate({2, ids.size()}, DType::kI32);
  executor.run_on_side_stream(SortTokens{ids, result, end});
  return result;
}

/// For a batch whose rows have adapters that have trained some tokens.
void embed_with_own_rows(Ops& op, const Weights& w, const Batch& batch, const Tensor& x) {
  const AdapterBank& bank = w.buffers.bank;
  op.run(Embedding{batch.tokens, w.wte.value, {}, x});
  op.run(PlaceOwnEmbeddings{batch.adapters, batch.tokens, bank.tokens, bank.embeddings, x});
  if (!w.wpe.value) return;
  const Tensor of_positions = op.like(x);
  op.run(Embedding{batch.positions, w.wpe.value, {}, of_positions});
  op.run(ScaleAdd{.x = x, .addend = of_positions, .y = x});
}

/// Each of LoRA's token rows gets the sum of dy over the places where its token stands.
void token_rows_backward(Executor& executor, const Weights& w, const Batch& batch, const Tensor& dy,
                         bool accumulate) {
  const Tensor& selector = w.buffers.selector;
  const Tensor one_hot = executor.allocate(dy.shape().with(-1, selector.cols()), selector.dtype());
  executor.run(Embedding{batch.tokens, selector, {}, one_hot});
  executor.run(MatmulWeightGrad{one_hot, dy, w.wte_rows.grad, accumulate || w.config().tied});
}

void tables_backward(Executor& executor, const Weights& w, const Batch& batch,
                     const SavedEmbeddings& saved, const Tensor& dy, bool accumulate) {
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

}  // namespace

Tensor embed(Ops& op, const Weights& w, const Batch& batch, SharedTensors& shared,
             SavedEmbeddings& saved) {
  const LayerEmbeddings& of_layers = w.layer_embeddings;
  if (op.pass().training && (w.wte.grad || w.wpe.grad || of_layers.table.grad))
    saved.sorted_tokens = sorted(op.executor(), batch.tokens, w.config().vocab);
  if (op.pass().training && w.wpe.grad && batch.positions)
    saved.sorted_positions = sorted(op.executor(), batch.positions, w.config().context);
  const Tensor& wte = w.wte.value;
  Tensor x = op.allocate({batch.tokens.rows(), batch.tokens.cols(), wte.cols()}, w.buffers.dtype);
  batch.adapters&& w.buffers.bank.tokens
      ? embed_with_own_rows(op, w, batch, x)
      : op.run(
            Embedding{batch.tokens, wte, w.wpe.value, x, w.wpe.value ? batch.positions : Tensor()});
  op.dropout(op.scale(x, w.embedding_scale), kEmbeddingSite);
  if (of_layers)
    shared.layer_inputs = embed_for_layers(op, of_layers, batch.tokens, x, saved.of_layers);
  if (!op.pass().training || !(of_layers.trains() || w.wte.grad || w.wte_rows.grad))
    saved.of_layers = {};
  return x;
}

void embed_backward(Ops& op, const Weights& w, const Batch& batch, const SharedTensors& shared,
                    const SavedEmbeddings& saved, const Tensor& dy) {
  if (saved.of_layers.x) {
    embed_for_layers_backward(op, w.layer_embeddings, batch.tokens, saved.sorted_tokens,
                              shared.dlayer_inputs, dy, saved.of_layers);
    op.executor().join();
  }
  op.dropout(op.scale(dy, w.embedding_scale), kEmbeddingSite);
  tables_backward(op.executor(), w, batch, saved, dy, op.pass().accumulate);
}

}  // namespace kiln
