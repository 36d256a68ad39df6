#pragma once

#include <string>
#include <vector>

#include "distributed/process_group.h"
#include "kiln/model.h"
#include "ops/plan.h"
#include "settings/setting.h"

namespace kiln {

using lm::DeviceChoice;
using lm::PrecisionChoice;

/// The device, precision and kernels that the user asks for.
struct ComputeSettings {
  DeviceChoice device = DeviceChoice::kAuto;
  PrecisionChoice precision = PrecisionChoice::kAuto;
  std::vector<std::string> kernels{};  ///< Each has the form OP=VARIANT[:BLOCK].
  std::string tuning{};                ///< A run's tuning.txt, whose matmul choices are followed.
  bool tuning_is_optional = false;     ///< Ignore that file if it is missing or is for another GPU.
  bool no_cudnn = false;
  bool one_stream = false;
  bool only_plans = false;  ///< Nothing will run, so `DeviceChoice::kCuda` needs no GPU.

  /// Opens the device. `automatic` is the type that `PrecisionChoice::kAuto` means on a GPU.
  [[nodiscard]] Compute open(DType automatic = DType::kBF16) const;
  /// Opens the device to generate text. Here the CPU takes bf16 too, but only to keep the matrices
  /// in. It still computes in fp32.
  [[nodiscard]] Compute open_for_generation() const;
  /// Opens this rank's own device, and connects it to those of the other ranks.
  [[nodiscard]] Compute open(const distributed::ProcessGroup& group) const;
};

inline constexpr const char* kDeviceHeading = "The device";

/// Returns a row for every member that has a flag. The rows refer to `settings`.
[[nodiscard]] SettingsTable table_of(ComputeSettings& settings);

}  // namespace kiln
