// The experts work on R rows, one for each pick, in groups by expert. These ops make that order,
// and move values into it and back.
#pragma once

#include <algorithm>

#include "ops/executor.h"

namespace kiln {

/// Expert e has the rows from starts[e] to starts[e + 1], each a multiple of `granule`. Rows that
/// only fill a group up, or lie after the last, are idle.
struct Groups {
  /// The tensor cores' kernels take whole tiles of so many rows.
  static constexpr int64_t kGpuGranule = 64;

  Tensor starts{};
  int64_t granule = 1;

  /// With room for the starts, and the granule that suits the device.
  [[nodiscard]] static Groups on(const Executor& executor, int64_t experts) {
    return {executor.allocate({experts + 1}, DType::kI32),
            executor.backend().info().is_gpu ? kGpuGranule : 1};
  }
  [[nodiscard]] int64_t count() const { return starts.size() - 1; }
  /// R, which is enough whatever the routes are.
  [[nodiscard]] int64_t rows_for(int64_t picks) const {
    return (picks + std::min(count(), picks) * (granule - 1)) / granule * granule;
  }
  auto fields() { return std::array{in("starts", starts), setting("granule", granule > 1)}; }
};

inline constexpr int32_t kIdleRow = -1;

/// Fills the `starts` of Groups. `places` (N, k) gets each pick's row, and `sources` (R) each row's
/// index in `picks`, or kIdleRow. Within a group, the picks keep their order.
struct GroupPicks {
  static constexpr std::string_view kName = "group_picks";
  Tensor picks, starts, places, sources;
  int64_t granule = 1;

  auto fields() {
    return std::array{in("picks", picks), out("starts", starts), out("places", places),
                      out("sources", sources), setting("granule", granule > 1)};
  }
  static double flops() { return 0; }
};

/// Each row of y is its token's row of x, or zeros if it is idle. A token has so many `picks`.
struct GatherRows {
  static constexpr std::string_view kName = "gather_rows";
  Tensor x, sources, y;
  int64_t picks = 1;

  auto fields() {
    return std::array{in("x", x), in("sources", sources), out("y", y), setting("picks", true)};
  }
  static double flops() { return 0; }
};

/// Each expert's row of `bias`, weighted by the fp32 gates of a token's picks. It has all three or
/// none.
struct GatedBias {
  Tensor bias{}, picks{}, gates{};

  [[nodiscard]] static GatedBias of(const Tensor& bias, const Tensor& picks, const Tensor& gates) {
    return bias ? GatedBias{bias, picks, gates} : GatedBias();
  }
  auto fields() {
    return std::array{optional(in("bias", bias)), optional(in("picks", picks)),
                      optional(in("gates", gates))};
  }
};

/// Each token's y is its `addend` and its bias, plus the rows of x at its `places`, in their order.
/// For those rows, this and GatherRows are each other's backward pass.
struct CombineRows {
  static constexpr std::string_view kName = "combine_rows";
  Tensor x, places, addend, y;
  GatedBias gated{};

  auto fields() {
    return std::array{in("x", x), in("places", places), optional(in("addend", addend)), out("y", y),
                      nested(gated)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
