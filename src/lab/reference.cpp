#include "lab/reference.h"

#include <algorithm>

#include "core/host_tensor.h"
#include "cpu/backend.h"
#include "lab/float64/reference.h"
#include "ops/executor.h"

namespace kiln::lab {
namespace {

Comparison compare_exactly(const Tensor& actual, const Tensor& expected) {
  Comparison result;
  const std::span<int32_t> wanted = elements<int32_t>(expected);
  const std::span<int32_t> found = elements<int32_t>(actual);
  for (std::size_t i = 0; i < wanted.size(); ++i)
    result.mismatches += wanted[i] != found[i] ? 1 : 0;
  result.passed = result.mismatches == 0;
  return result;
}

template <class Body>
void for_each_output(Op& op, Op& host, const Body& body) {
  const Operands on_device = op.operands();
  const Operands on_host = host.operands();
  for (std::size_t i = 0; i < on_device.size(); ++i) {
    if (on_device[i].access != Access::kRead) body(on_device[i], *on_host[i].tensor);
  }
}

}  // namespace

Op host_copy(Backend& backend, Op op) {
  for (const Operand& operand : op.operands()) {
    Tensor& tensor = *operand.tensor;
    tensor =
        operand.access != Access::kWrite
            ? backend.download(tensor)
            : host_tensor(tensor.shape(), is_real(tensor.dtype()) ? DType::kF32 : tensor.dtype());
  }
  return op;
}

Op expected_of(Backend& backend, const Op& op) {
  static const std::unique_ptr<Backend> cpu = cpu::make_backend();
  Op host = host_copy(backend, op);
  if (backend.info().is_gpu) {
    Executor(*cpu, *cpu).run(host);
  } else {
    float64::Values values = float64::values_of(host);
    float64::apply_in_float64(op, values);
    float64::store_outputs(values, host);
  }
  return host;
}

Comparison compare_outputs(Backend& backend, Op op, Op expected, std::string_view variant) {
  Comparison result;
  for_each_output(op, expected, [&](const Operand& output, const Tensor& wanted) {
    const Tensor found = backend.download(*output.tensor);
    result.merge(is_real(found.dtype())
                     ? compare_to_scale(found, wanted, tolerance_for(op, output.name, variant))
                     : compare_exactly(found, wanted));
  });
  return result;
}

void upload_outputs(Backend& backend, Op op, Op host, bool only_updated) {
  for_each_output(op, host, [&](const Operand& output, const Tensor& value) {
    if (!only_updated || output.access != Access::kWrite) backend.upload(value, *output.tensor);
  });
}

void poison_outputs(Backend& backend, Op op) {
  for (const Operand& operand : op.operands()) {
    if (operand.access == Access::kWrite) backend.fill_bytes(*operand.tensor, 0xff);
  }
}

}  // namespace kiln::lab
