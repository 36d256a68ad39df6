#include "infer/streamed_logits.h"

#include <algorithm>

#include <numeric>
#include "core/host_tensor.h"
#include "cpu/backend.h"
#include "model/transformer.h"
#include "ops/softcap.h"

namespace kiln {
namespace {

class Streamer {
 public:
  Streamer(const WeightSource& model, std::span<const int32_t> tokens)
      : model_(model), table_(model.config), tokens_(tokens) {}

  /// A model of that block and the final norm alone. The first also has the embeddings, in which
  /// token t is the t-th of the text.
  [[nodiscard]] Weights load_block(int64_t layer) {
    Config one = model_.config;
    one.lone_layer = layer;
    one.vocab = std::ssize(tokens_);
    one.tied = true;
    const auto read_own = [&](const Parameter& parameter) {
      if (parameter.role == Role::kEmbedding && layer > 0) return host_tensor(parameter.shape);
      Tensor whole = read(parameter.name());
      if (parameter.module != "wte" && parameter.module != "layer_wte") return whole;
      Tensor rows = host_tensor(parameter.shape);
      for (int64_t t = 0; t < one.vocab; ++t)
        convert_on_host(whole.slice(tokens_[t], 1), rows.slice(t, 1));
      return rows;
    };
    return load_weights(executor_, {one, read_own}, DType::kF32);
  }

  /// The head is widened to fp32 a few rows at a time.
  [[nodiscard]] Tensor logits(const Tensor& hidden) {
    constexpr int64_t kRows = 4096;
    const Tensor head = read(model_.config.tied ? "wte.weight" : "head.weight");
    Ops op(executor_, {});
    const Tensor by_token = host_tensor({head.rows(), hidden.rows()});
    for (int64_t first = 0; first < head.rows(); first += kRows) {
      const int64_t count = std::min(kRows, head.rows() - first);
      const Tensor part =
          head_logits(op, with_dtype(head.slice(first, count), DType::kF32), hidden.matrix());
      convert_on_host(part, by_token.slice(first, count));
    }
    if (const double cap = model_.config.logit_cap; cap > 0)
      op.run(Softcap{by_token, static_cast<float>(cap)});
    return transposed(by_token);
  }

  [[nodiscard]] Executor& executor() { return executor_; }

 private:
  [[nodiscard]] Tensor read(const std::string& name) const {
    return model_.read(*std::ranges::find(table_.parameters, name, &Parameter::name));
  }

  const WeightSource& model_;
  ParameterTable table_;
  std::span<const int32_t> tokens_;
  std::unique_ptr<Backend> cpu_ = cpu::make_backend();
  Executor executor_{*cpu_, *cpu_};
};

}  // namespace

Tensor streamed_logits(const WeightSource& model, std::span<const int32_t> tokens) {
  Streamer streamer(model, tokens);
  Ops op(streamer.executor(), {});
  const Batch batch{host_tensor({1, std::ssize(tokens)}, DType::kI32)};
  std::iota(batch.tokens.as<int32_t>(), batch.tokens.as<int32_t>() + tokens.size(), 0);
  SharedTensors shared;
  Residual r;
  Tensor hidden;
  for (int64_t layer = 0; layer < model.config.layers; ++layer) {
    const Weights one = streamer.load_block(layer);
    if (SavedEmbeddings unused; layer == 0) r.skip = embed(op, one, batch, shared, unused);
    SavedBlock saved;
    r = block_forward(op, one.blocks[0], batch, {}, shared, r, saved);
    if (layer + 1 == model.config.layers) hidden = final_norm(op, one, r).y.plain;
  }
  return streamer.logits(hidden);
}

}  // namespace kiln
