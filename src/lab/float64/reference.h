#pragma once

// Each file in this folder registers the references of one family of ops. They share no arithmetic
// with either back end.

#include <functional>
#include <map>

#include "core/registry.h"
#include "ops/op.h"

namespace kiln::lab::float64 {

using Vector = std::vector<double>;
/// By operand name. An operand that is absent is empty, and the members of a list are joined.
using Values = std::map<std::string_view, Vector>;

/// An op as plain float64 loops. Both functions take only sizes and settings from the op.
struct Reference {
  std::string_view op;
  /// Fills in the outputs, which start as zeros unless the op also reads them.
  std::function<void(const Op&, Values&)> compute;
  /// For an op with gradients, the number that they are the gradients of: each output "dX" must be
  /// its derivative by the values "X". It also puts in what the forward pass would have saved.
  std::function<double(const Op&, Values&)> objective;
};

template <class TypedOp>
Reference reference(void (*compute)(const TypedOp&, Values&),
                    double (*objective)(const TypedOp&, Values&) = nullptr) {
  Reference result{
      TypedOp::kName, [compute](const Op& op, Values& v) { compute(op.get<TypedOp>(), v); }, {}};
  if (objective != nullptr)
    result.objective = [objective](const Op& op, Values& v) {
      return objective(op.get<TypedOp>(), v);
    };
  return result;
}

[[nodiscard]] const Reference& reference_for(const Op& op);
/// The values of an op whose operands are on the host, as `host_copy` leaves them.
[[nodiscard]] Values values_of(Op host);
/// Stores the outputs in such an op's operands, rounded to fp32.
void store_outputs(const Values& values, Op host);
inline void apply_in_float64(const Op& op, Values& values) {
  reference_for(op).compute(op, values);
}

/// Gives the operands that share a name one after the other.
class ListReader {
 public:
  explicit ListReader(const Values& values) : values_(values) {}

  Vector operator()(std::string_view name, const Tensor& like) {
    if (!like) return {};
    const auto end = values_.at(name).begin() + (taken_[name] += like.size());
    return {end - like.size(), end};
  }

 private:
  const Values& values_;
  std::map<std::string_view, int64_t> taken_;
};

}  // namespace kiln::lab::float64
