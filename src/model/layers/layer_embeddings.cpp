#include "model/layers/layer_embeddings.h"
#include <cmath>
#include "ops/embedding.h"
#include "ops/scale_add.h"

namespace kiln {
namespace {

float table_scale(const LayerEmbeddings& w) {
  return std::sqrt(static_cast<float>(w.norm.weight.value.size()));
}

/// A view with one row for each token and layer.
Tensor by_layer(const Tensor& all, const LayerEmbeddings& w) {
  const int64_t size = w.norm.weight.value.size();
  return all.reshape({1, all.size() / size, size});
}

}  // namespace

Tensor embed_for_layers(Ops& op, const LayerEmbeddings& w, const Tensor& tokens, const Tensor& x,
                        SavedLayerEmbeddings& saved) {
  const Tensor rows = op.like(x, w.table.value.cols());
  op.run(Embedding{tokens, w.table.value, {}, rows});
  op.scale(rows, table_scale(w));
  saved.x = x;
  const Tensor projected = linear(op, saved.x, w.projection);
  // The division by √channels before the norm amounts to a larger epsilon.
  Norm norm = w.norm;
  norm.epsilon *= static_cast<float>(x.cols());
  Residual sum = norm_add(op, by_layer(projected, w), by_layer(rows, w), norm, {}, saved.normed);
  run_deferred_norms(op, sum.branch);
  return sum.skip.reshape(rows.shape());
}

void embed_for_layers_backward(Ops& op, const LayerEmbeddings& w, const Tensor& tokens,
                               const Tensor& sorted, const Tensor& dy, const Tensor& dx,
                               const SavedLayerEmbeddings& saved) {
  const Tensor dprojected =
      add_norm_backward(op, {{}, by_layer(dy, w)}, saved.normed, w.norm, {}).skip;
  op.run(ScaleAdd{.x = linear_backward(op, dprojected.reshape(dy.shape()), saved.x, w.projection),
                  .addend = dx,
                  .y = dx});
  if (!w.table.grad) return;
  if (!op.pass().accumulate) op.executor().fill_bytes(w.table.grad, 0);
  op.run(EmbeddingBackward{tokens, sorted, op.scale(dy, table_scale(w)), w.table.grad, {}});
}

Tensor layer_input(Ops& op, const LayerInput& w, MatmulInput& x, const Tensor& inputs,
                   SavedLayerInput& saved) {
  if (op.pass().generating) {
    saved.gated = decode_linear(op, x, w.gate, Activation::kGelu, inputs, w.columns.first);
    return linear(op, saved.gated, w.proj);
  }
  saved.gates = linear(op, x, w.gate);
  saved.gated = op.like(saved.gates);
  op.run(Gate{saved.gates, inputs, saved.gated.plain, {}, w.columns, true});
  return linear(op, saved.gated, w.proj);
}

void layer_input_backward(Ops& op, const LayerInput& w, MatmulInput& d, const MatmulInput& x,
                          const Tensor& inputs, const Tensor& dinputs,
                          const SavedLayerInput& saved) {
  const Tensor dgated = linear_backward(op, d, saved.gated, w.proj);
  const Tensor dgates = op.like(saved.gates);
  op.run(GateBackward{dgated, saved.gates, inputs, dgates, dinputs, {}, w.columns, true});
  d = linear_backward(op, output_grad(op, dgates, w.gate), x, w.gate);
}

}  // namespace kiln
