#pragma once

#include <string_view>
#include <vector>

#include "core/numeric.h"
#include "kiln/tensor.h"

namespace kiln {

enum class Access : uint8_t { kRead, kWrite, kUpdate };

/// Lets the lab and the tests treat all ops alike. The members of a list share a name.
struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access;
};
using Operands = std::vector<Operand>;

inline Operand in(std::string_view name, Tensor& tensor) { return {name, &tensor, Access::kRead}; }
inline Operand out(std::string_view name, Tensor& tensor, bool also_read = false) {
  return {name, &tensor, also_read ? Access::kUpdate : Access::kWrite};
}

/// What changes from step to step. Ops point to it, and a replayed graph reads it afresh.
struct StepClock {
  uint64_t seed = 0;
  int64_t step = 0;  ///< From 0.
  float learning_rate = 0;
};

}  // namespace kiln
