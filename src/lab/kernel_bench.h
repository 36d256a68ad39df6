#pragma once

#include "lab/cases.h"
#include "lab/compare.h"
#include "lab/cost.h"

namespace kiln::lab {

struct KernelTiming {
  std::string variant;
  int block_size = 0;  ///< 0 for the variant's own choice.
  Comparison check{};
  double milliseconds = 0;  ///< 0 if the check failed.
};

struct KernelReport {
  Cost cost;
  std::vector<KernelTiming> timings;  ///< Variants that cannot run the case have none.
};

struct KernelBenchSettings {
  CaseShape shape;
  std::vector<std::string> variants{};  ///< Empty for all.
  bool all_block_sizes = true;
};

/// Checks each variant against the CPU at each block size, then times those that passed. A case of
/// more than 8192 tokens is checked on fewer rows of its batch, and the optimizer on one layer.
[[nodiscard]] KernelReport bench_kernel(const Compute& compute, const Case& which,
                                        const KernelBenchSettings& settings);

/// How a variant takes to an op.
struct Fit {
  bool accepts = false;
  bool has_block_size = false;
};
[[nodiscard]] Fit probe(Backend& backend, const Variant& variant, const Op& op);

inline constexpr std::array<int, 6> kBlockSizes{32, 64, 128, 256, 512, 1024};

}  // namespace kiln::lab
