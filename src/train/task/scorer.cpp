#include "train/task/scorer.h"
#include <fmt/core.h>
#include <cstring>
#include <numeric>
#include "core/host_tensor.h"
#include "data/example_loader.h"
#include "system/progress_counter.h"
#include "system/status_line.h"

namespace kiln {

Scorer::HostBatch::HostBatch(Batch rows)
    : batch(std::move(rows)),
      planes(host_tensor({kSharingPlanes, batch.tokens.rows(), batch.tokens.cols()}, DType::kI32)),
      sizes(find_shared_prefixes(batch, planes)) {}

Tensor Scorer::start_losses(const HostBatch& host) {
  Executor& executor = context_.executor;
  Backend& backend = executor.backend();
  const SharingSizes sizes = host.sizes;
  Batch unweighed = host.batch;
  unweighed.loss_weights = {};
  const Batch rows = upload_batch(executor, unweighed, context_.weights.config());
  const Tensor planes =
      sizes.tokens > 0 ? executor.allocate(host.planes.shape(), DType::kI32) : Tensor();
  executor.upload(host.planes, planes);
  const auto run = [&] {
    return compute_losses(executor, context_.weights, with_shared_prefixes(rows, planes, sizes));
  };
  // Otherwise a matmul's kernel would depend on whether a step has had these sizes yet.
  if (backend.info().is_gpu && tuned_.insert(sizes).second)
    backend.tune([&] { std::ignore = run(); });
  return run();
}

void Scorer::for_own_batches(const Examples& set, const MakeBatch& make, const UseBatch& use) {
  const distributed::ProcessGroup& group = context_.group;
  const Packing packing(set, context_.seq, 0, 0);
  const int64_t rows = context_.batch;
  group.all_or_throw([&] {
    StatusLine status;
    const int64_t stride = group.ranks() * rows;
    std::optional<HostBatch> next;
    for (int64_t first = group.rank() * rows; first < packing.rows(); first += stride) {
      if (first > 2 * context_.rows())
        status.update(fmt::format("scoring: {} of {} rows", first, packing.rows()));
      const HostBatch host = next ? *next : HostBatch(make(packing, first));
      const Tensor losses = start_losses(host);
      // The host makes the next batch while the device works on this one.
      if (first + stride < packing.rows()) next.emplace(make(packing, first + stride));
      std::vector<int64_t> examples;
      for (int64_t row = first; row < first + rows; ++row)
        std::ranges::copy(packing.examples_in(row), std::back_inserter(examples));
      use(host.batch, context_.executor.backend().download(losses), examples);
      note_progress();
    }
  });
}

std::vector<float> Scorer::merged(std::vector<float> own) const {
  std::vector<float> all(own.size());
  for (const std::string& bytes :
       context_.group.share(std::string(bytes_of(std::span<const float>(own))))) {
    std::memcpy(own.data(), bytes.data(), bytes.size());
    std::ranges::transform(all, own, all.begin(), std::plus());
  }
  return all;
}

std::vector<float> Scorer::log_probabilities(const Examples& set) {
  const int64_t seq = context_.seq;
  std::vector<float> own(set.size());
  for_own_batches(
      set,
      [&](const Packing& packing, int64_t first) {
        return packed_batch(packing, first, context_.batch, seq);
      },
      [&](const Batch& batch, const Tensor& losses, const std::vector<int64_t>& examples) {
        const auto* values = losses.as<float>();
        int64_t at = 0;
        for (const int64_t example : examples) {
          const int64_t length = set.positions_from(example);
          const int32_t* targets = batch.targets.as<int32_t>();
          // The rest of a row may be padding, which has no target.
          if (std::all_of(targets + at, targets + round_up(at, seq),
                          [](int32_t id) { return id == kNoTarget; }))
            at = round_up(at, seq);
          own[example] =
              static_cast<float>(-std::accumulate(values + at, values + at + length, 0.0));
          at += length;
        }
      });
  return merged(own);
}

}  // namespace kiln
