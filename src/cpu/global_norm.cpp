#include <cmath>
#include <numeric>

#include "cpu/simd.h"
#include "ops/global_norm.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool global_norm(Call& call, const GlobalNorm& op) {
  const Tensor partials = call.scratch({ceil_div(op.x.size(), kPiece)});
  if (call.dry()) return true;
  const auto* x = op.x.as<float>();
  auto* squares = partials.as<float>();
  for_pieces(op.x.size(), kPiece, [&](int64_t first, int64_t count) {
    squares[first / kPiece] = dot(x + first, x + first, count);
  });
  const double total = std::accumulate(squares, squares + partials.size(), 0.0);
  *op.norm.as<float>() = static_cast<float>(std::sqrt(total));
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", global_norm)});
});

}  // namespace
}  // namespace kiln::cpu
