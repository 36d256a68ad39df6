#include "infer/streamed_logits.h"

#include <algorithm>

#include "core/host_tensor.h"
#include "cpu/backend.h"
#include "model/transformer.h"

namespace kiln {
namespace {

class Streamer {
 public:
  explicit Streamer(const WeightSource& model) : model_(model), table_(model.config) {}

  [[nodiscard]] Tensor embed(std::span<const int32_t> tokens) const {
    Tensor x = host_tensor({std::ssize(tokens), model_.config.channels});
    const Tensor wte = read("wte.weight");
    for (int64_t t = 0; t < x.rows(); ++t) convert_on_host(wte.slice(tokens[t], 1), x.slice(t, 1));
    if (model_.config.learned_positions()) {
      const Tensor wpe = with_dtype(read("wpe.weight"), DType::kF32);
      std::transform(x.as<float>(), x.as<float>() + x.size(), wpe.as<float>(), x.as<float>(),
                     std::plus());
    }
    return x.view(0, {1, x.rows(), x.cols()}, DType::kF32);
  }

  /// A model of that block and the final norm alone.
  [[nodiscard]] Weights load_block(int64_t layer) {
    Config one = model_.config.with_only_layer(layer);
    one.vocab = 1;
    one.tied = true;
    const auto read_own = [&](Parameter parameter) {
      if (parameter.role == Role::kEmbedding) return host_tensor(parameter.shape);
      if (parameter.layer != kNoLayer) parameter.layer = layer;
      return read(parameter.name());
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
    return transposed(by_token);
  }

  [[nodiscard]] Executor& executor() { return executor_; }

 private:
  [[nodiscard]] Tensor read(const std::string& name) const {
    return model_.read(*std::ranges::find(table_.parameters, name, &Parameter::name));
  }

  const WeightSource& model_;
  ParameterTable table_;
  std::unique_ptr<Backend> cpu_ = cpu::make_backend();
  Executor executor_{*cpu_, *cpu_};
};

}  // namespace

Tensor streamed_logits(const WeightSource& model, std::span<const int32_t> tokens) {
  Streamer streamer(model);
  Ops op(streamer.executor(), {});
  Residual r{streamer.embed(tokens)};
  Tensor hidden;
  for (int64_t layer = 0; layer < model.config.layers; ++layer) {
    const Weights one = streamer.load_block(layer);
    if (layer == 0) op.scale(r.skip, one.embedding_scale);
    SavedBlock saved;
    r = block_forward(op, one.blocks[0], {}, {}, r, saved);
    if (layer + 1 == model.config.layers) hidden = final_norm(op, one, r).y.plain;
  }
  return streamer.logits(hidden);
}

}  // namespace kiln
