#pragma once

#include <functional>

#include "model/weights.h"

namespace kiln {

/// All that training carries from one step to the next, as the host sees it.
struct Snapshot {
  enum class Part : uint8_t {
    kMaster,
    kExpAvg,    ///< AdamW's m, or Muon's.
    kExpAvgSq,  ///< AdamW's v, and 0 for Muon's matrices.
    kRounded,   ///< The bf16 working weights, which stochastic rounding made.
  };

  Config config;
  int64_t steps = 0;
  bool has_rounded = false;
  /// Fetches one part, so that a reader or a writer need hold only one at a time. The rounded one
  /// may come in bf16, and the rest are fp32.
  std::function<Weights(Part)> part{};
  /// Screen's rings and its count. Empty rings start anew.
  std::vector<float> windows{};
  int32_t seen = 0;
  /// The peak of each FP8 scale. With none, a run in FP8 measures them before its first step.
  std::vector<float> peaks{};

  [[nodiscard]] std::vector<Part> parts() const {
    std::vector<Part> all{Part::kMaster, Part::kExpAvg, Part::kExpAvgSq};
    if (has_rounded) all.push_back(Part::kRounded);
    return all;
  }
};

}  // namespace kiln
