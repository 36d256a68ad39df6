#include "ops/gate_rows.h"
#include "cpu/activation.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void scale_row(const Tensor& from, const Tensor& to, int64_t row, float factor) {
  const float* x = from.as<float>() + row * from.cols();
  std::transform(x, x + from.cols(), to.as<float>() + row * from.cols(),
                 [factor](float value) { return factor * value; });
}

bool forward(Call& call, const GateRows& op) {
  if (call.dry()) return true;
  for_pieces(op.x.rows(), 1, [&](int64_t row, int64_t) {
    scale_row(op.x, op.y, row, sigmoid(op.logits.as<float>()[row]));
  });
  return true;
}

bool backward(Call& call, const GateRowsBackward& op) {
  if (call.dry()) return true;
  const int64_t cols = op.x.cols();
  for_pieces(op.x.rows(), 1, [&](int64_t row, int64_t) {
    const float logit = op.logits.as<float>()[row];
    op.dlogits.as<float>()[row] =
        sigmoid(logit) * sigmoid(-logit) *
        dot(op.dy.as<float>() + row * cols, op.x.as<float>() + row * cols, cols);
    scale_row(op.dy, op.dx, row, sigmoid(logit));
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", forward), variant("cpu", backward)});
});

}  // namespace
}  // namespace kiln::cpu
