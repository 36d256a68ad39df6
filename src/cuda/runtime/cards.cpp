#include "cuda/runtime/cards.h"

#include <array>

namespace kiln::cuda {
namespace {

/// Dense peaks in TFLOP/s from NVIDIA's data sheets: bf16 with fp32 sums, and plain fp32.
struct Card {
  std::string_view name;
  double bf16, fp32;
};
/// A name must match in full. A MIG slice's is longer, as is that of a cut-down model.
constexpr std::array<Card, 12> kCards{{{"NVIDIA H100 PCIe", 756, 51},
                                       {"NVIDIA H100 NVL", 835, 60},
                                       {"NVIDIA H200 NVL", 835, 60},
                                       {"NVIDIA H100 80GB HBM3", 989, 67},
                                       {"NVIDIA H200", 989, 67},
                                       {"NVIDIA A100-SXM4-40GB", 312, 19.5},
                                       {"NVIDIA A100-SXM4-80GB", 312, 19.5},
                                       {"NVIDIA A100-PCIE-40GB", 312, 19.5},
                                       {"NVIDIA A100 80GB PCIe", 312, 19.5},
                                       {"NVIDIA L40S", 362, 91.6},
                                       {"NVIDIA GeForce RTX 4090", 165.2, 82.6},
                                       {"NVIDIA GeForce RTX 3090", 71, 35.6}}};

}  // namespace

DeviceInfo info_by_name(const std::string& name) {
  for (const Card& card : kCards) {
    if (name == card.name) return {name, true, card.bf16 * 1e12, card.fp32 * 1e12};
  }
  return {name, true, {}, {}};
}

}  // namespace kiln::cuda
