#include "lab/float64/reference.h"

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln::lab::float64 {
namespace {

/// Calls `body` with the elements of a host tensor.
template <class Body>
void with_elements(const Tensor& host, const Body& body) {
  if (host.dtype() == DType::kI32) {
    body(elements<int32_t>(host));
  } else if (host.dtype() == DType::kU8) {
    body(elements<uint8_t>(host));
  } else {
    body(elements<float>(host));
  }
}

}  // namespace

Values values_of(Op host) {
  Values values;
  for (const Operand& operand : host.operands()) {
    Vector& all = values[operand.name];
    with_elements(*operand.tensor,
                  [&](auto own) { all.insert(all.end(), own.begin(), own.end()); });
  }
  return values;
}

void store_outputs(const Values& values, Op host) {
  ListReader next(values);
  for (const Operand& operand : host.operands()) {
    if (operand.access == Access::kRead) continue;
    const Vector result = next(operand.name, *operand.tensor);
    with_elements(*operand.tensor, [&](auto own) { std::ranges::copy(result, own.begin()); });
  }
}

const Reference& reference_for(const Op& op) {
  static const std::vector<std::vector<Reference>> files = Registration<Reference>::by_file();
  for (const std::vector<Reference>& file : files) {
    for (const Reference& found : file) {
      if (found.op == op.name()) return found;
    }
  }
  fail("{} has no float64 reference", op.name());
}

}  // namespace kiln::lab::float64
