#include "ops/add_columns.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool add_columns(Call& call, const AddColumns& op) {
  if (call.dry()) return true;
  for_pieces(op.x.rows(), 1, [&](int64_t row, int64_t) {
    add_to(op.y.as<float>() + (row + 1) * op.y.cols() - op.count,
           op.x.as<float>() + (row + 1) * op.x.cols() - op.count, op.count);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", add_columns, {"count"})});
});

}  // namespace
}  // namespace kiln::cpu
