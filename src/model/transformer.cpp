#include "model/transformer.h"

#include <utility>

namespace kiln {
namespace {

constexpr int64_t kEmbeddingSite = 0;
constexpr int64_t kNoLayer = -1;

/// Calls `keep` with what each block saved.
template <class Keep>
Normed forward(Ops& op, const Weights& w, const Tensor& tokens, const Keep& keep) {
  Residual r{op.dropout(op.encoder(tokens, w.wte, w.wpe), kEmbeddingSite)};
  for (int64_t layer = 0; layer < w.config.layers; ++layer) {
    op.enter_layer(layer);
    Saved saved;
    r = block_forward(op, w.blocks[layer], {layer, w.config.heads}, std::move(r), saved);
    keep(saved);
  }
  op.enter_layer(kNoLayer);
  return op.add_norm(r, w.lnf);
}

}  // namespace

Batch allocate_batch(const Executor& executor, int64_t rows, int64_t seq) {
  return {executor.allocate({rows, seq}, DType::kI32), executor.allocate({rows, seq}, DType::kI32),
          executor.allocate({rows, seq}, DType::kF32)};
}

Tensor hidden_states(Ops& op, const Weights& w, const Tensor& tokens) {
  op.begin({});
  return forward(op, w, tokens, [](const Saved&) {}).y.plain;
}

Tensor logits_of(Ops& op, const Weights& w, const Tensor& hidden) {
  return op.logits(hidden, w.wte);
}

void compute_losses(Ops& op, const Weights& w, const Batch& batch) {
  op.head_loss(hidden_states(op, w, batch.tokens), {w.wte, w.config.vocab}, batch.targets,
               batch.losses);
}

void prefill(Ops& op, const Weights& w, const Tensor& tokens, const KvCache& cache) {
  op.begin({});
  auto layer = cache.begin();
  forward(op, w, tokens, [&](const Saved& s) { op.run(FillCache{s.qkv, *layer++}); });
}

Tensor decode(Ops& op, const Weights& w, const Tensor& tokens, const Tensor& positions,
              const KvCache& cache) {
  const Tensor x = op.encoder(tokens, w.wte, w.wpe, positions);
  Tensor logits = op.allocate(x.shape().with(-1, w.wte.rows()), DType::kF32);
  op.run(DecodeModel{x, positions, w.blocks, cache, w.lnf, w.wte, logits, w.config.heads});
  return logits;
}

void compute_gradients(Ops& op, const Weights& w, const Weights& grad, const Batch& batch,
                       const GradientSettings& settings) {
  const Config& config = w.config;
  Pass pass = settings.pass;
  pass.training = true;
  op.begin(pass);
  const Tensor sorted = op.sort_tokens(batch.tokens, config.vocab);
  std::vector<Saved> saved;
  Normed last = forward(op, w, batch.tokens,
                        [&](const Saved& s) { forget(saved.emplace_back(s), settings.recompute); });

  // The residual branch that enters a layer is the MLP of the layer before.
  const auto branch_into = [&](int64_t layer) -> Ops::Branch {
    if (layer == 0) return {};
    return {grad.blocks[layer - 1].down, BlockPlace{layer - 1, config.heads}.down_site()};
  };
  Residual d{{},
             op.head_loss_backward(last.y.plain, {w.wte, config.vocab}, batch.targets, batch.losses,
                                   settings.loss_scale, grad.wte)};
  d = op.add_norm_backward(d, std::exchange(last, {}), w.lnf, grad.lnf, branch_into(config.layers));
  for (int64_t layer = config.layers - 1; layer >= 0; --layer) {
    op.enter_layer(layer);
    const BlockPlace at{layer, config.heads};
    recall(op, w.blocks[layer], at, saved[layer]);
    d = block_backward(op, w.blocks[layer], grad.blocks[layer], at, std::move(d),
                       std::move(saved[layer]), branch_into(layer));
    if (settings.after_block) settings.after_block(layer);
  }
  op.enter_layer(kNoLayer);
  op.join();
  op.encoder_backward(op.dropout(d.skip, kEmbeddingSite), batch.tokens, sorted, grad.wte, grad.wpe);
}

}  // namespace kiln
