#include "optim/optimizer.h"

#include "core/check.h"
#include "core/host_tensor.h"
#include "model/weight_store.h"
#include "ops/convert.h"
#include "ops/global_norm.h"

namespace kiln {

Optimizer::Optimizer(const Compute& compute, const Executor& executor, const ParameterTable& table,
                     DType grad_dtype, const OptimizerSettings& settings)
    : settings_(settings),
      partition_(compute, table.trainable, settings.muon.has_value()),
      whole_regions_(settings.size_with_slots > 0 ? Layout::kFirstBlock
                                                  : std::ssize(table.trainable.regions)),
      blocks_are_on_host_(settings.size_with_slots > 0 && partition_.alone()),
      vectors_(table.trainable.vectors()) {
  if (table.trainable.size() == 0) reject("the model has no trainable parameter");
  const auto floats = [&](int64_t count) { return executor.allocate({count}, DType::kF32); };
  const auto state = [&](int64_t count, DType dtype) {
    return settings.on_host ? executor.allocate_on_host({count}, dtype)
                            : executor.allocate({count}, dtype);
  };
  const auto own_part = [&](const Tensor& whole) {
    if (blocks_are_on_host_) return state(partition_.size(), whole.dtype());
    return partition_.alone() ? whole : executor.allocate({partition_.size()}, whole.dtype());
  };
  weights_.flat = executor.allocate(
      {settings.size_with_slots > 0 ? settings.size_with_slots : table.trainable.size()},
      compute.dtype);
  grads_ = executor.allocate(weights_.flat.shape(), grad_dtype);
  own_grads_ = own_part(grads_);
  if (compute.dtype == settings.state) {
    master_ = own_part(weights_.flat);
    if (settings.state != DType::kF32 && vectors_.count > 0)
      weights_.fp32_vectors = floats(vectors_.count);
  } else {
    rounded_ = own_part(weights_.flat);
    master_ = state(partition_.size(), DType::kF32);
    const bool master_serves = partition_.alone() && settings.fp32_norms && !settings.on_host;
    const bool needs_copy = vectors_.count > 0 && !master_serves;
    weights_.fp32_vectors = needs_copy ? floats(vectors_.count) : part_of(master_, vectors_);
  }
  exp_avg_ = state(partition_.size(), settings.state);
  // Muon's matrices come last, so AdamW has the stretch before them.
  const int64_t adamw_end = settings.muon ? first_block() : partition_.size();
  exp_avg_sq_ = state(std::max(adamw_end, kParameterGranule), settings.state);
  decays_ = executor.allocate({exp_avg_sq_.size() / kParameterGranule}, DType::kU8);
  find_decaying(table);
  if (partition_.alone() && !table.config.lora)
    region_norms_ = floats(std::ssize(table.trainable.regions));
  find_adamw_groups(adamw_end);
  if (settings.muon) find_muon_groups(table);
}

void Optimizer::find_decaying(const ParameterTable& table) {
  for (const Parameter& parameter : table.parameters) {
    if (parameter.trainable && parameter.decays() && keeps(Part::kExpAvgSq, parameter))
      decaying_.push_back(partition_.share_of(parameter).own);
  }
}

void Optimizer::find_adamw_groups(int64_t end) {
  const Span head = partition_.own_region(Layout::kHead);
  const RateFactors& factors = settings_.rate_factors;
  for (const AdamWGroup& group :
       {AdamWGroup{partition_.own_region(Layout::kEmbeddings), factors.embedding},
        AdamWGroup{head, factors.head}, AdamWGroup{{head.end(), end - head.end()}, 1}}) {
    if (group.own.count == 0) continue;
    if (adamw_groups_.empty() || adamw_groups_.back().rate_factor != group.rate_factor) {
      adamw_groups_.push_back(group);
    } else {
      adamw_groups_.back().own.count += group.own.count;
    }
  }
}

void Optimizer::find_muon_groups(const ParameterTable& table) {
  std::vector<std::vector<MuonGroup::Matrix>> of_block(table.config.layers);
  for (const Parameter& parameter : table.parameters) {
    if (!parameter.trainable || !parameter.is_block_matrix()) continue;
    const int64_t first = table.trainable.regions[Layout::region_of(parameter)].first;
    of_block[parameter.layer].push_back(
        {parameter.offset - first, parameter.shape[0] / std::max<int64_t>(parameter.experts, 1),
         parameter.shape[1], parameter.experts});
  }
  for (int64_t layer = 0; layer < table.config.layers; ++layer) {
    const Span own = partition_.own_region(Layout::kFirstBlock + layer);
    if (own.count == 0) continue;
    if (muon_groups_.empty() || muon_groups_.back().matrices != of_block[layer])
      muon_groups_.push_back({{own.first, 0}, 0, of_block[layer]});
    muon_groups_.back().own.count += own.count;
    muon_groups_.back().blocks += 1;
  }
}

const Tensor& Optimizer::tensor_of(Part part) const {
  const std::array tensors{&master_, &exp_avg_, &exp_avg_sq_, &rounded_};
  return *tensors.at(static_cast<std::size_t>(part));
}

Tensor Optimizer::home_of(const Tensor& own, int64_t at) const {
  if (!blocks_are_on_host_ || at >= first_block()) return own;
  if (&own == &own_grads_) return grads_;
  return &own == &own_weights() ? weights_.flat : own;
}

bool Optimizer::keeps(Part part, const Parameter& parameter) const {
  if (part == Part::kRounded) return has(part);
  return part != Part::kExpAvgSq || !settings_.muon || !parameter.is_block_matrix();
}

void Optimizer::clear(const Executor& executor) const {
  // No kernel writes the gaps between parameters, so they stay zero from here on.
  for (const Tensor& tensor : {own_grads_, master_, exp_avg_, exp_avg_sq_, region_norms_})
    executor.fill_bytes(tensor, 0);

  const Tensor flags = host_tensor(decays_.shape(), DType::kU8);
  for (const Span span : decaying_) {
    for (int64_t at = span.first / kParameterGranule;
         span.count > 0 && at * kParameterGranule < span.end(); ++at)
      flags.as<uint8_t>()[at] = 1;
  }
  executor.upload(flags, decays_);
}

void Optimizer::load(const Executor& executor, Part part, const Parameter& parameter,
                     const Tensor& host) const {
  const auto [skipped, own] = partition_.share_of(parameter);
  if (keeps(part, parameter) && own.count > 0)
    executor.upload(host.flat().slice(skipped, own.count),
                    part_of(home_of(tensor_of(part), own.first), own));
}

void Optimizer::round_to_nearest(Executor& executor) const {
  if (!rounded_) return;
  executor.run(Convert{master_, rounded_});
  if (blocks_are_on_host_)
    executor.copy(rounded_.slice(0, first_block()), weights_.flat.slice(0, first_block()));
}

Tensor Optimizer::read(const Executor& executor, Part part, const Parameter& parameter,
                       bool receives) const {
  if (!keeps(part, parameter)) return receives ? host_tensor(parameter.shape) : Tensor();
  const Tensor whole =
      partition_.gather(executor, home_of(tensor_of(part), parameter.offset), parameter);
  if (executor.dry()) return {};
  Tensor host = receives ? host_tensor(parameter.shape, whole.dtype()) : Tensor();
  executor.copy(whole, host);
  executor.backend().synchronize();
  return host;
}

Span Optimizer::slot_of(int64_t layer) const {
  const int64_t size = (grads_.size() - first_block()) / WeightStore::kSlots;
  return {first_block() + layer % WeightStore::kSlots * size,
          partition_.own_region(Layout::kFirstBlock + layer).count};
}

void Optimizer::find_norm(Executor& executor, int64_t region) const {
  const Span place = region < whole_regions_ ? partition_.own_region(region)
                                             : slot_of(region - Layout::kFirstBlock);
  if (region_norms_ && place.count > 0)
    executor.run(GlobalNorm{part_of(grads_, place), region_norms_.slice(region, 1)});
}

void Optimizer::start_reducing(Executor& executor, int64_t region) const {
  region < whole_regions_ ? partition_.start_reducing(executor, region, grads_, own_grads_)
                          : find_norm(executor, region);
}

void Optimizer::finish_reducing(Executor& executor, const Tensor& norm) const {
  start_reducing(executor, Layout::kEmbeddings);
  start_reducing(executor, Layout::kVectors);
  for (int64_t region = 0; region < whole_regions_; ++region) find_norm(executor, region);
  partition_.finish_reducing(executor);
  executor.run(GlobalNorm{region_norms_ ? region_norms_ : own_grads_, norm});
  if (!partition_.alone()) executor.run(GlobalNorm{partition_.stack(executor, norm), norm});
}

AdamW Optimizer::update_of(Span own, const AdamWGroup& group, const Tensor& norm,
                           const StepClock& clock) const {
  const Span granules{own.first / kParameterGranule, own.count / kParameterGranule};
  const auto part = [&](const Tensor& all) { return part_of(home_of(all, own.first), own); };
  return {part(own_grads_),
          norm,
          part_of(decays_, granules),
          part(exp_avg_),
          part(exp_avg_sq_),
          part(master_),
          part(rounded_),
          settings_.adamw,
          &clock,
          group.rate_factor,
          own.first - group.own.first,
          group.own.count};
}

AdamW Optimizer::block_update(int64_t layer, const Tensor& norm, const StepClock& clock) const {
  return update_of(partition_.own_region(Layout::kFirstBlock + layer), adamw_groups_.back(), norm,
                   clock);
}

void Optimizer::update(Executor& executor, const Tensor& norm, const StepClock& clock) const {
  const int64_t end = blocks_are_on_host_ ? first_block() : partition_.size();
  for (const AdamWGroup& group : adamw_groups_) {
    const Span own{group.own.first, std::min(group.own.end(), end) - group.own.first};
    if (own.count > 0) executor.run(update_of(own, group, norm, clock));
    if (group.own.end() > end && !settings_.leaves_blocks)
      executor.run(update_of({end, group.own.end() - end}, group, norm, clock));
  }
  run_muon(executor, norm, clock);
}

void Optimizer::run_muon(Executor& executor, const Tensor& norm, const StepClock& clock) const {
  // One op updates the same matrix in each of so many equal parts of a stretch.
  const auto update = [&](Span stretch, int64_t parts, int64_t offset,
                          const MuonGroup::Matrix& matrix) {
    const auto in_parts = [&](const Tensor& own) {
      return own ? part_of(own, stretch).reshape({parts, stretch.count / parts}) : own;
    };
    executor.run(Muon{in_parts(own_grads_), norm, in_parts(exp_avg_), in_parts(master_),
                      in_parts(rounded_), offset, matrix.rows, matrix.cols,
                      settings_.muon.value_or(MuonSettings()), settings_.adamw, &clock});
  };
  for (const MuonGroup& group : muon_groups_) {
    for (const MuonGroup::Matrix& matrix : group.matrices) {
      if (matrix.experts == 0) update(group.own, group.blocks, matrix.offset, matrix);
      for (int64_t block = 0; matrix.experts > 0 && block < group.blocks; ++block) {
        const int64_t first =
            group.own.first + block * (group.own.count / group.blocks) + matrix.offset;
        update({first, matrix.experts * matrix.rows * matrix.cols}, matrix.experts, 0, matrix);
      }
    }
  }
}

void Optimizer::all_gather_weights(Executor& executor) const {
  if (!blocks_are_on_host_)
    partition_.gather(executor, own_weights(), weights_.flat, whole_regions_);
  if (!weights_.fp32_vectors) return;
  if (settings_.fp32_norms && rounded_) {
    partition_.gather_vectors(executor, master_, weights_.fp32_vectors);
  } else {
    executor.run(Convert{part_of(weights_.flat, vectors_), weights_.fp32_vectors});
  }
}

}  // namespace kiln
