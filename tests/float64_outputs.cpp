#include "float64_outputs.h"

#include <gtest/gtest.h>

#include "core/host_tensor.h"
#include "lab/reference.h"

namespace kiln::test {
namespace {

Vector widened(const Tensor& host) {
  const auto widen = [](auto values) { return Vector(values.begin(), values.end()); };
  if (host.dtype() == DType::kI32) return widen(elements<int32_t>(host));
  return host.dtype() == DType::kU8 ? widen(elements<uint8_t>(host)) : widen(elements<float>(host));
}

}  // namespace

Values values_of(Backend& backend, const Op& op) {
  return lab::float64::values_of(lab::host_copy(backend, op));
}

void expect_outputs(Backend& backend, Op op, const Values& expected, std::string_view variant) {
  lab::float64::ListReader next(expected);
  for (const Operand& operand : op.operands()) {
    if (operand.access == Access::kRead) continue;
    const Tensor found = backend.download(*operand.tensor);
    const Vector wanted = next(operand.name, found);
    if (!is_real(found.dtype())) {
      EXPECT_EQ(widened(found), wanted) << operand.name;
      continue;
    }
    const Tensor narrowed = host_tensor(found.shape());
    std::copy(wanted.begin(), wanted.end(), narrowed.as<float>());
    const double tolerance = lab::tolerance_for(op, operand.name, variant);
    const lab::Comparison result = lab::compare_to_scale(found, narrowed, tolerance);
    EXPECT_TRUE(result.passed) << operand.name << ": " << result.mismatches
                               << " mismatches, largest " << result.max_error << ", RMSE "
                               << result.rmse << ", tolerance " << tolerance;
  }
}

}  // namespace kiln::test
