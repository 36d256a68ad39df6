#pragma once

#include <vector>
#include "ops/qk_norm.h"

namespace kiln::cpu {

/// RoPE at one token. With no frequencies it does nothing.
class TokenRotation {
 public:
  /// `token` counts through all rows, which have `seq` each.
  TokenRotation(const Rotation& rope, int64_t token, int64_t seq, bool inverse);

  void turn(float* head) const;

 private:
  std::vector<float> cosines_, sines_;
};

}  // namespace kiln::cpu
