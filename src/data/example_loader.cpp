#include "data/example_loader.h"

#include "core/host_tensor.h"
#include "ops/cross_entropy.h"

namespace kiln {

Batch packed_batch(const Packing& packing, int64_t first, int64_t rows, int64_t seq) {
  Batch batch = Batch::of_planes(host_tensor(Batch::planes_shape(rows, seq, true), DType::kI32));
  batch.loss_weights = {};
  std::vector<uint8_t> scored(seq);
  for (int64_t row = 0; row < rows; ++row) {
    const auto row_of = [row](const Tensor& plane) {
      return elements<int32_t>(plane.slice(row, 1));
    };
    const std::span<int32_t> targets = row_of(batch.targets);
    const std::span<int32_t> positions = row_of(batch.positions);
    const std::span<int32_t> starts = row_of(batch.sequence_starts);
    packing.fill_row(first + row, row_of(batch.tokens), targets, positions, scored);
    for (int32_t t = 0; t < seq; ++t) {
      if (scored[t] == 0) targets[t] = kNoTarget;
      starts[t] = t - positions[t];
    }
  }
  return batch;
}

ExampleLoader::ExampleLoader(const Examples& examples, int64_t rows_per_step, int64_t seq,
                             uint64_t seed)
    : examples_(&examples),
      rows_per_step_(rows_per_step),
      seq_(seq),
      seed_(seed),
      packing_(examples, seq, seed, 0) {}

std::pair<const Packing&, int64_t> ExampleLoader::rows_of(int64_t step) {
  const int64_t steps_per_epoch = ceil_div(packing_.rows(), rows_per_step_);
  if (const int64_t epoch = step / steps_per_epoch; epoch != epoch_) {
    packing_ = Packing(*examples_, seq_, seed_, epoch);
    epoch_ = epoch;
  }
  return {packing_, step % steps_per_epoch * rows_per_step_};
}

Batch ExampleLoader::batch(int64_t step) {
  const auto [packing, first] = rows_of(step);
  return packed_batch(packing, first, rows_per_step_, seq_);
}

}  // namespace kiln
