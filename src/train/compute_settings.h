#pragma once

#include <string>
#include <vector>

#include "distributed/process_group.h"
#include "ops/plan.h"

namespace kiln {

/// `kAuto` takes a GPU if there is one.
enum class DeviceChoice : uint8_t { kAuto, kCpu, kCuda };
/// `kFp8` is bf16, with FP8 for the matmuls of training.
enum class PrecisionChoice : uint8_t { kAuto, kFp32, kBf16, kFp8 };

/// The device, precision and kernels that the user asks for.
struct ComputeSettings {
  DeviceChoice device = DeviceChoice::kAuto;
  PrecisionChoice precision = PrecisionChoice::kAuto;
  std::vector<std::string> kernels{};  ///< Each has the form OP=VARIANT[:BLOCK].
  std::string tuning{};                ///< A run's tuning.txt, whose matmul choices are followed.
  bool tuning_is_optional = false;     ///< Ignore that file if it is missing or is for another GPU.
  bool no_cudnn = false;
  bool one_stream = false;

  /// Opens the device. `automatic` is the type that `PrecisionChoice::kAuto` means on a GPU.
  [[nodiscard]] Compute open(DType automatic = DType::kBF16) const;
  /// Opens this rank's own device, and connects it to those of the other ranks.
  [[nodiscard]] Compute open(const distributed::ProcessGroup& group) const;
};

}  // namespace kiln
