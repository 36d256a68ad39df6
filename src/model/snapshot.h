#pragma once

#include "model/weight_source.h"

namespace kiln {

/// All that training carries from one step to the next, as the host sees it.
struct Snapshot {
  enum class Part : uint8_t {
    kMaster,    ///< The weights themselves. A frozen parameter has only this, and LoRA's base
                ///< nothing.
    kExpAvg,    ///< AdamW's first moment, or Muon's momentum.
    kExpAvgSq,  ///< AdamW's second moment, and 0 for Muon's matrices.
    kRounded,   ///< The bf16 working weights, which stochastic rounding made.
  };

  ParameterTable table;
  int64_t steps = 0;
  bool has_rounded = false;
  /// Fetches one tensor at a time, as a ParameterReader does.
  std::function<Tensor(Part, const Parameter&)> read{};
  // The next two are as in WeightSource.
  std::string hf_config{};
  OtherParts others{};
  /// Recent losses and gradient norms, for the outlier check. If empty, the check restarts.
  std::vector<float> windows{};
  int32_t window_count = 0;  ///< See OutlierCheck's `count`.
  /// For each site of each of the table's FP8 modules. If empty, a run in FP8 measures these before
  /// its first step.
  std::vector<float> amax_history{};
  bool weights_only = false;         ///< It serves as a model, and not to go on training.
  DType moment_dtype = DType::kF32;  ///< What holds the moments exactly.
  bool is_sharded = false;           ///< No rank is to hold all of it at once, even on the host.

  [[nodiscard]] const Config& config() const { return table.config; }
  [[nodiscard]] std::vector<Part> parts() const {
    if (weights_only) return {Part::kMaster};
    std::vector<Part> all{Part::kMaster, Part::kExpAvg, Part::kExpAvgSq};
    if (has_rounded) all.push_back(Part::kRounded);
    return all;
  }
  [[nodiscard]] bool has(Part part, const Parameter& parameter) const {
    return parameter.trainable || (part == Part::kMaster && !config().lora);
  }
  /// One part of all parameters. It finds them by index, so the reader's table need not agree on
  /// which ones train.
  [[nodiscard]] WeightSource weights(Part part = Part::kMaster) const {
    return {config(),
            [own = table.parameters, fetch = read, part](const Parameter& parameter) {
              return fetch(part, own.at(parameter.index));
            },
            hf_config, false, others};
  }
};

}  // namespace kiln
