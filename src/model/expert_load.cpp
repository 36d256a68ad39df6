#include "model/expert_load.h"
#include <numeric>
#include "core/host_tensor.h"

namespace kiln {
namespace {

double sum_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

/// The sum of a host tensor's slices along its first axis.
std::vector<double> sum_of_slices(const Tensor& tensor) {
  std::vector<double> sums(tensor.size() / tensor.shape()[0]);
  std::size_t next = 0;
  for (const float value : elements<float>(tensor)) sums[next++ % sums.size()] += value;
  return sums;
}

/// A token's probabilities add up to 1, so their total counts the tokens of all layers.
double balance_loss(const Tensor& load) {
  const std::vector<double> pooled = sum_of_slices(load);
  const auto picks = std::span(pooled).first(load.cols());
  const auto probabilities = std::span(pooled).last(load.cols());
  const double tokens = std::max(sum_of(probabilities), 1.0);
  return static_cast<double>(load.cols()) *
         std::inner_product(picks.begin(), picks.end(), probabilities.begin(), 0.0) /
         (tokens * tokens);
}

}  // namespace

Shape expert_load_shape(const Config& config) {
  int64_t layers = 0;
  for (int64_t index = 0; index < config.layers; ++index)
    layers += config.layer(index).experts ? 1 : 0;
  return layers > 0 ? Shape{layers, 2, config.experts} : Shape();
}

RouteTally::RouteTally(Ops& op, const Config& config, const Batch& batch)
    : op_(op),
      balance_{.weight =
                   op.pass().balance_weight.value_or(static_cast<float>(config.balance_weight))},
      load_(op.pass().expert_load) {
  const Shape shape = expert_load_shape(config);
  if (!load_ && balance_.weight > 0 && shape.rank() > 0) load_ = op.allocate(shape, DType::kF32);
  if (!load_) return;
  balance_.pooled = op.allocate({config.experts}, DType::kF32);
  balance_.counted = op.allocate(batch.targets.shape(), DType::kF32);
  op.executor().fill_bytes(balance_.pooled, 0);
  op.run(MarkCounted{batch.targets, batch.sequence_starts, balance_.counted});
  // A shared token counts once for each of its copies.
  balance_.counted = batch.sharing.spread_backward(
      op.executor(), balance_.counted.reshape({batch.targets.size(), 1}));
}

void RouteTally::add(const Routes& routes) {
  if (load_ && routes.picks)
    op_.run(TallyRoutes{routes.probabilities, routes.picks, balance_.counted,
                        load_.slice(added_++, 1), balance_.pooled});
}

std::vector<std::pair<std::string, double>> expert_metrics(const Tensor& loads) {
  const int64_t layers = loads.shape()[1];
  const int64_t experts = loads.cols();
  double loss = 0;
  int64_t batches = 0;  // That have any tokens.
  for (int64_t index = 0; index < loads.shape()[0]; ++index) {
    const double own = balance_loss(loads.slice(index, 1).reshape({layers, 2, experts}));
    loss += own;
    batches += own != 0 ? 1 : 0;
  }
  const std::vector<double> totals = sum_of_slices(loads);
  double overload = 0;
  int64_t idle = 0;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto picks = std::span(totals).subspan(2 * layer * experts, experts);
    overload +=
        std::ranges::max(picks) * static_cast<double>(experts) / std::max(sum_of(picks), 1.0);
    idle += std::ranges::count(picks, 0);
  }
  return {{"balance_loss", loss / static_cast<double>(std::max<int64_t>(batches, 1))},
          {"expert_overload", overload / static_cast<double>(layers)},
          {"idle_experts", static_cast<double>(idle) / static_cast<double>(layers * experts)}};
}

}  // namespace kiln
