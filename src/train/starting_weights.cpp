#include "train/starting_weights.h"

#include <numeric>

#include "core/host_tensor.h"
#include "system/log.h"

namespace kiln {
namespace {

/// Training pulls the rows of tokens that never occur towards zero, or all in one direction. So
/// such a row is tiny, or nearly the same as that of a token beside it.
bool looks_untrained(const Tensor& table, int64_t token) {
  constexpr int64_t kNeighbours = 16;
  const int64_t first = std::max<int64_t>(token - kNeighbours, 0);
  const auto dot = [&](int64_t one, int64_t other) {
    const Tensor a = with_dtype(table.slice(one, 1), DType::kF32);
    const Tensor b = with_dtype(table.slice(other, 1), DType::kF32);
    return std::inner_product(a.as<float>(), a.as<float>() + a.size(), b.as<float>(), 0.0);
  };
  const double own = dot(token, token);
  if (const int64_t ordinary = table.rows() / 2; own <= 1e-4 * dot(ordinary, ordinary)) return true;
  for (int64_t other = first; other < std::min(token + kNeighbours, table.rows()); ++other) {
    if (other != token && dot(token, other) > 0.999 * std::sqrt(own * dot(other, other)))
      return true;
  }
  return false;
}

WeightSource watching_the_stop_token(WeightSource weights, const Examples& examples) {
  const std::vector<int32_t>& stops = examples.tokenizer.stop_tokens();
  std::size_t at = 0;
  while (at < examples.ids.size() &&
         (examples.scored[at] == 0 || std::ranges::count(stops, examples.ids[at]) == 0))
    ++at;
  if (at == examples.ids.size()) return weights;
  weights.read = [read = weights.read, stop = examples.ids[at],
                  name = examples.tokenizer.decode(std::span(examples.ids).subspan(at, 1))](
                     const Parameter& parameter) {
    Tensor tensor = read(parameter);
    if ((parameter.module == "wte" || parameter.role == Role::kHead) && !parameter.trainable &&
        looks_untrained(tensor, stop)) {
      notice_once(fmt::format(
          "warning: the stop token {} looks untrained in this model, and LoRA leaves its row "
          "frozen, so the model may never learn to stop. --train-embeddings trains it",
          name));
    }
    return tensor;
  };
  return weights;
}

}  // namespace

WeightSource starting_weights(const RunPlan& plan) {
  const auto& resumed = plan.directory.resumed();
  // A resumed adapter is attached to the plan's model, which has its base.
  if (resumed && !plan.model.config().lora) return resumed->snapshot.weights();
  WeightSource weights = plan.model.weights(plan.step.seed);
  if (plan.settings.init == InitChoice::kZero)
    weights.read = zero_initialised(weights.config, plan.step.seed).read;
  if (plan.data.examples) weights = watching_the_stop_token(weights, plan.data.examples->train);
  // Fresh weights follow from the shape and the seed, which the ranks have compared already.
  if (plan.group.ranks() == 1 || plan.model.is_fresh()) return weights;
  // The engine reads each tensor once and in order, so the checksum is complete at the last.
  weights.read = [read = weights.read, group = plan.group,
                  last = ParameterTable(weights.config).parameters.back().index,
                  checksum = uint32_t{0}](const Parameter& parameter) mutable {
    Tensor tensor = read(parameter);
    checksum = crc32_of(
        {static_cast<const char*>(tensor.data()), static_cast<std::size_t>(tensor.bytes())},
        checksum);
    if (parameter.index == last)
      group.require_same(
          {{"the starting weights (--model)", fmt::format("the checksum {:08x}", checksum)}});
    return tensor;
  };
  return weights;
}

}  // namespace kiln
