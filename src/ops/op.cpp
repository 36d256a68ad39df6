#include "ops/op.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace kiln {

DropoutMask DropoutSite::mask() const {
  if (!*this) return {};
  // The scale follows the rate as 16 bits can express it, so the mean stays exact.
  constexpr float kLevels = 65536;
  const float threshold = std::min(std::round(rate * kLevels), kLevels - 1);
  return {Random(clock->seed, Purpose::kDropout, clock->step, site),
          static_cast<uint32_t>(threshold), kLevels / (kLevels - threshold)};
}

std::string_view name_of(const Op& op) {
  return std::visit([](const auto& typed) { return std::decay_t<decltype(typed)>::kName; }, op);
}

Operands operands_of(Op& op) {
  Operands operands = std::visit([](auto& typed) { return typed.operands(); }, op);
  std::erase_if(operands, [](const Operand& operand) { return !*operand.tensor; });
  return operands;
}

std::string describe(Op op) {
  std::string text(name_of(op));
  for (const Operand& operand : operands_of(op)) {
    text += fmt::format(" {}={}{}", operand.name, to_string(operand.tensor->dtype()),
                        to_string(operand.tensor->shape()));
  }
  return text;
}

}  // namespace kiln
