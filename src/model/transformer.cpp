#include "model/transformer.h"

#include <utility>

#include "model/expert_load.h"
#include "model/one_kernel_decoder.h"
#include "ops/decode.h"
#include "ops/embedding.h"

namespace kiln {
namespace {

float logit_scale(const Weights& w) { return static_cast<float>(1 / w.config().logit_divisor); }

/// From the embedding x to the final norm. `keep` is given what each block saved.
Normed run_blocks(Ops& op, const Weights& w, const Batch& batch, const KvCache& cache,
                  SharedTensors& shared, Tensor x,
                  const std::function<void(const SavedBlock&)>& keep = {}) {
  Residual r{std::move(x)};
  WeightStore* store = w.buffers.store.get();
  if (store != nullptr && !op.pass().training) store->announce_pass(op.executor());
  for (const Block& block : w.blocks) {
    if (store != nullptr) store->take_forward(op.executor(), block.layer);
    op.executor().enter_layer(block.layer);
    SavedBlock saved;
    r = block_forward(op, block, batch, cache.of(block), shared, std::move(r), saved);
    if (keep) keep(saved);
  }
  op.executor().enter_layer(kNoLayer);
  return final_norm(op, w, r);
}

/// A block as the backward pass takes it. With LoRA, that can often end at the first one's
/// adapters.
Block for_backward(const Weights& w, int64_t layer) {
  Block block = w.blocks[layer];
  if (layer == 0 && w.config().lora && !w.wte.grad && !w.wpe.grad && !w.wte_rows.grad &&
      !w.layer_embeddings.trains() && !block.mixer_norms.before.weight.grad)
    block.attention.qkv.skips_dx = block.delta.in.skips_dx = true;
  return block;
}

/// From the tokens to the final norm, for a pass that keeps nothing.
MatmulInput run_model(Ops& op, const Weights& w, const Batch& batch, const KvCache& cache) {
  SharedTensors shared;
  SavedEmbeddings unused;
  Tensor x = embed(op, w, batch, shared, unused);
  return run_blocks(op, w, batch, cache, shared, std::move(x)).y;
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
                    Recompute level, const ActivationStash* stash) {
  pass.training = true;
  Ops op(executor, pass);
  Activations saved;
  saved.stash = stash;
  if (w.buffers.dithered) op.run(Fp8Dither{w.buffers.fp8.scales, w.buffers.dithered, pass.clock});
  Tensor x = embed(op, w, batch, saved.shared, saved.embeddings);
  RouteTally tally(op, w.config(), batch);
  saved.last = run_blocks(op, w, batch, {}, saved.shared, std::move(x), [&](const SavedBlock& s) {
    tally.add(s.mixture.routes);
    drop_activations(saved.blocks.emplace_back(s), level);
    if (stash != nullptr) stash->put(executor, saved.blocks);
  });
  saved.shared.balance = tally.balance();
  return saved;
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
    if (saved.stash != nullptr)
      saved.stash->take(executor, std::span(saved.blocks).first(layer + 1));
    if (w.buffers.store) w.buffers.store->take_backward(executor, layer, pass.accumulate);
    executor.enter_layer(layer);
    recompute(op, w.blocks[layer], batch, shared, saved.blocks[layer]);
    d = block_backward(op, for_backward(w, layer), batch, shared, std::move(d),
                       std::move(saved.blocks[layer]),
                       layer > 0 ? last_branch_of(w.blocks[layer - 1]) : BranchSource());
    if (w.buffers.store) w.buffers.store->release_backward(executor, layer, pass.accumulate);
    if (on_complete) on_complete(Layout::kFirstBlock + layer);
  }
  executor.enter_layer(kNoLayer);
  executor.join();
  if (d.skip) embed_backward(op, w, batch, shared, saved.embeddings, d.skip);
}

void compute_gradients(Executor& executor, const Weights& w, const Batch& batch,
                       const Tensor& losses, const GradientSettings& settings) {
  Activations saved =
      forward(executor, w, batch, settings.pass, settings.recompute, settings.stash);
  Tensor dhidden = settings.loss(executor, w, batch, saved.hidden(), losses, settings.pass);
  backward(executor, w, batch, settings.pass, std::move(saved), std::move(dhidden),
           settings.on_complete);
}

void follow_forward(Executor& executor, const Weights& w) {
  for (const Block& block : w.blocks) w.buffers.store->take_forward(executor, block.layer);
}

void follow_gradients(Executor& executor, const Weights& w, const RegionListener& on_complete) {
  follow_forward(executor, w);
  on_complete(Layout::kHead);
  for (int64_t layer = w.config().layers - 1; layer >= 0; --layer) {
    w.buffers.store->take_backward(executor, layer, true);
    w.buffers.store->release_backward(executor, layer, true);
    on_complete(Layout::kFirstBlock + layer);
  }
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

Tensor compute_losses(Executor& executor, const Weights& w, const Batch& batch) {
  Tensor losses = executor.allocate(batch.targets.shape(), DType::kF32);
  head_losses(executor, w, batch, hidden_states(executor, w, batch), losses);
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
  const Pass pass{.generating = true,
                  .decoding = !is_paged || batch.tokens.rows() <= kMostDecodedRows,
                  .one_per_sequence = is_paged,
                  .adapters = batch.adapters};
  Ops op(executor, pass);
  SharedTensors shared;
  SavedEmbeddings unused;
  const Tensor x = embed(op, w, batch, shared, unused);
  const auto logits_by = [&](Ops& ops) {
    return capped_logits(ops, w, run_blocks(ops, w, batch, cache, shared, x).y, batch.adapters);
  };
  return pass.decoding && suits_one_kernel(w.config()) && !w.buffers.store
             ? decode_in_one_kernel(op, batch, x, logits_by)
             : logits_by(op);
}

Tensor extend_sequences(Executor& executor, const Weights& w, const Batch& batch,
                        const KvCache& cache, const WantedRows& wanted) {
  const int64_t rows = batch.tokens.rows();
  const bool decoding = rows <= kMostDecodedRows && wanted.rows.size() == rows;
  Ops op(executor, {.generating = true, .decoding = decoding, .adapters = batch.adapters});
  const MatmulInput hidden = run_model(op, w, batch, cache);
  if (decoding) return capped_logits(op, w, hidden, wanted.adapters);
  if (!wanted.rows) return {};
  const Tensor chosen =
      executor.allocate({1, wanted.rows.size(), hidden.plain.cols()}, hidden.plain.dtype());
  executor.run(Embedding{wanted.rows, hidden.plain.matrix(), {}, chosen});
  return capped_logits(op, w, chosen, wanted.adapters);
}

}  // namespace kiln
