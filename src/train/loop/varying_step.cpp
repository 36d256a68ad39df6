#include "train/loop/varying_step.h"
#include "core/host_tensor.h"

namespace kiln {

Tensor VaryingStep::allocate_staging() const {
  const Shape part = state_.part.shape();
  return executor_.backend().allocate_staging(part.with(0, state_.own_batches.count * part[0]),
                                              DType::kI32);
}

Batch VaryingStep::batch_of(SharingSizes sizes) const {
  const int64_t own = state_.input.shape()[0];
  return with_shared_prefixes(Batch::of_planes(state_.part.slice(0, own)),
                              state_.part.slice(own, kSharingPlanes), sizes);
}

int64_t VaryingStep::scratch_bytes(SharingSizes sizes) {
  const auto [place, is_new] = scratch_bytes_.try_emplace(sizes);
  if (!is_new) return place->second;
  ExecutorOptions options = executor_.options();
  options.dry = true;
  options.observer = nullptr;
  Arena arena;
  Executor dry(executor_.backend(), arena, options);
  const bool is_alone = state_.own_batches.count == 1;
  state_.run_part(dry, batch_of(sizes), true, is_alone);
  if (!is_alone) state_.run_part(dry, batch_of(sizes), false, true);
  return place->second = arena.peak_bytes();
}

std::optional<SharingSizes> VaryingStep::stage(const Tensor& planes, int64_t index,
                                               const Tensor& part) {
  const int64_t own = planes.shape()[0];
  const int64_t size = part.size() / part.shape()[0];
  for (int64_t plane = 0; plane < own; ++plane)
    std::copy_n(planes.slice(plane, 1).as<int32_t>() + (state_.own_batches.first + index) * size,
                size, part.slice(plane, 1).as<int32_t>());
  const Batch batch = Batch::of_planes(part.slice(0, own));
  // The first micro-batch ends the step, so it always runs.
  if (index > 0 && std::ranges::count(elements<int32_t>(batch.targets), kNoTarget) == size)
    return std::nullopt;
  const SharingSizes sizes = find_shared_prefixes(batch, part.slice(own, kSharingPlanes));
  // The memory plan is for whole rows. Where few activations are kept, sharing may take more.
  return scratch_bytes(sizes) <= scratch_bytes({}) ? sizes : SharingSizes();
}

void VaryingStep::record(const Key& key, const Tensor& part) {
  if (replays_.contains(key)) return;
  Backend& backend = executor_.backend();
  const Batch batch = batch_of(key.sizes);
  if (backend.info().is_gpu) {
    backend.copy(part, state_.part);
    backend.tune([&] { state_.run_part(executor_, batch, key.first, false); });
  }
  const auto run = [this, batch, key] { state_.run_part(executor_, batch, key.first, key.last); };
  replays_[key] = state_.settings.graph ? backend.record(run) : run;
}

void VaryingStep::submit(const Tensor& planes, const Tensor& staging) {
  const int64_t count = state_.own_batches.count;
  const auto share = [count](const Tensor& all, int64_t index) {
    const int64_t size = all ? all.shape()[0] / count : 0;
    return all ? all.slice(index * size, size) : all;
  };
  // Each part leaves its results where the first micro-batch has them, so that one comes last.
  std::vector<std::pair<int64_t, Key>> parts;
  for (int64_t index = count - 1; index >= 0; --index) {
    if (const std::optional<SharingSizes> sizes = stage(planes, index, share(staging, index)))
      parts.emplace_back(index, Key{*sizes, parts.empty(), index == 0});
  }
  // Tuning spoils the gradients, so it comes before the step.
  for (const auto& [index, key] : parts) record(key, share(staging, index));
  const std::array results{state_.own_losses, state_.own_expert_loads};
  for (const Tensor& all : results) executor_.fill_bytes(all, 0);
  for (const auto& [index, key] : parts) {
    executor_.copy(share(staging, index), state_.part);
    replays_.at(key)();
    if (index == 0) break;
    for (const Tensor& all : results) executor_.copy(share(all, 0), share(all, index));
  }
}

}  // namespace kiln
