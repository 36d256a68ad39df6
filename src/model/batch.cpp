#include "model/batch.h"

#include <cmath>

#include "core/check.h"
#include "core/host_tensor.h"
#include "ops/cross_entropy.h"

namespace kiln {
namespace {

Tensor plane(const Tensor& planes, int64_t index, DType dtype = DType::kI32) {
  if (index >= planes.shape()[0]) return {};
  return planes.slice(index, 1).view(0, {planes.shape()[1], planes.cols()}, dtype);
}

void copy_within(const Tensor& from, const Tensor& to, int64_t low, int64_t end,
                 std::string_view what) {
  convert_on_host(from, to);
  for (const int32_t value : elements<int32_t>(to)) {
    if (value < low || value >= end)
      fail("a batch has the {} {}; expected {} to {}", what, value, low, end - 1);
  }
}

/// Each token either begins a sequence, or goes on with that of the token before it.
void check_starts(const Tensor& sequence_starts) {
  const std::span<int32_t> starts = elements<int32_t>(sequence_starts);
  for (int64_t i = 0; i < std::ssize(starts); ++i) {
    const int64_t t = i % sequence_starts.cols();
    if (starts[i] != t && (t == 0 || starts[i] != starts[i - 1]))
      fail("a batch's token {} is in a sequence that begins at {}", t, starts[i]);
  }
}

void copy_weights(const Batch& given, const Batch& prepared) {
  const std::span<int32_t> targets = elements<int32_t>(prepared.targets);
  const std::span<float> weights = elements<float>(prepared.loss_weights);
  const bool has_weights = static_cast<bool>(given.loss_weights);
  if (has_weights) convert_on_host(given.loss_weights, prepared.loss_weights);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const bool scored = targets[i] != kNoTarget;
    if (!has_weights) weights[i] = scored ? 1 : 0;
    if (!std::isfinite(weights[i]) || (!scored && weights[i] != 0))
      fail("a batch has the loss weight {} for the target {}", weights[i], targets[i]);
  }
}

}  // namespace

Batch Batch::of_rows(const Tensor& rows) { return {plane(rows, 0), plane(rows, 1)}; }

Batch Batch::of_planes(const Tensor& planes) {
  return {plane(planes, 0),
          plane(planes, 1),
          plane(planes, 2, DType::kF32),
          plane(planes, 3),
          plane(planes, 4),
          {},
          {},
          {},
          {plane(planes, 5), plane(planes, 6, DType::kF32), plane(planes, 7, DType::kF32),
           plane(planes, 8, DType::kF32)}};
}

Batch Batch::slice(int64_t first_row, int64_t rows) const {
  const auto part = [&](const Tensor& all) { return all ? all.slice(first_row, rows) : all; };
  return {part(tokens),
          part(targets),
          part(loss_weights),
          part(positions),
          part(sequence_starts),
          {},
          {},
          {},
          {part(pairs.starts), part(pairs.sides), part(pairs.references), part(pairs.shares)}};
}

void prepare_batch(const Batch& given, const Config& config, const Batch& prepared) {
  if (given.is_packed() != prepared.is_packed() ||
      given.is_packed() != static_cast<bool>(given.positions))
    fail("a batch must have positions and sequence starts if its step is packed, and only then");
  copy_within(given.tokens, prepared.tokens, 0, config.vocab, "token");
  copy_within(given.targets, prepared.targets, kNoTarget, config.vocab, "target");
  copy_weights(given, prepared);
  if (!given.is_packed()) return;
  copy_within(given.positions, prepared.positions, 0, config.context, "position");
  convert_on_host(given.sequence_starts, prepared.sequence_starts);
  check_starts(prepared.sequence_starts);
  if (!prepared.pairs) return;
  for (const auto member :
       {&PairPlanes::starts, &PairPlanes::sides, &PairPlanes::references, &PairPlanes::shares})
    convert_on_host(given.pairs.*member, prepared.pairs.*member);
  check_starts(prepared.pairs.starts);
}

void normalise_loss_weights(const Batch& prepared) {
  const std::span<float> weights = elements<float>(prepared.loss_weights);
  double total = 0;
  for (const float weight : weights) {
    if (weight < 0) fail("a batch has the loss weight {}, and a mean takes none below 0", weight);
    total += weight;
  }
  if (total == 0) fail("a batch has no token that counts towards its loss");
  for (float& weight : weights) weight /= static_cast<float>(total);
}

Batch upload_batch(const Executor& executor, const Batch& host, const Config& config) {
  const Shape shape = Batch::planes_shape(host.tokens.rows(), host.tokens.cols(), host.is_packed());
  const Tensor planes = executor.allocate(shape, DType::kI32);
  if (!executor.dry()) {
    const Tensor prepared = host_tensor(shape, DType::kI32);
    prepare_batch(host, config, Batch::of_planes(prepared));
    normalise_loss_weights(Batch::of_planes(prepared));
    executor.upload(prepared, planes);
  }
  return Batch::of_planes(planes);
}

}  // namespace kiln
