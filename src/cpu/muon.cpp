#include "ops/muon.h"
#include "cpu/blas.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Calls body(index in the op's tensors, index in x) on all threads.
template <class Body>
void for_each_element(const Muon& op, const Body& body) {
  const int64_t size = op.rows * op.cols;
  for (int64_t layer = 0; layer < op.master.rows(); ++layer) {
    const int64_t start = layer * op.master.cols() + op.offset;
    for_pieces(size, kPiece, [&](int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) body(start + i, layer * size + i);
    });
  }
}

void normalise(const Tensor& matrix) {
  auto* x = matrix.as<float>();
  double squares = 0;
  for (int64_t first = 0; first < matrix.size(); first += kPiece)
    squares += dot(x + first, x + first, std::min(kPiece, matrix.size() - first));
  const float norm = std::max(static_cast<float>(std::sqrt(squares)), MuonRule::kSmallestNorm);
  for (int64_t i = 0; i < matrix.size(); ++i) x[i] /= norm;
}

bool muon(Call& call, const Muon& op) {
  const bool applies = !call.dry() && std::isfinite(*op.norm.as<float>());
  const Tensor start = call.scratch({op.master.rows(), op.rows, op.cols});
  if (applies) {
    const float scale = op.shared.gradient_scale(*op.norm.as<float>());
    for_each_element(op, [&, x = start.as<float>(), m = op.m.as<float>(),
                          grad = op.grad.as<float>()](int64_t at, int64_t i) {
      x[i] = MuonRule::advance(m[at], grad[at] * scale, op.settings.momentum);
    });
    for (int64_t layer = 0; layer < op.master.rows(); ++layer) normalise(start.slice(layer, 1));
  }
  const Tensor result = orthogonalise(call, start, [&](const Gemm& gemm) {
    if (applies) multiply(gemm);
  });
  if (!applies) return true;
  for_each_element(
      op, [rule = MuonRule::at(op), x = result.as<float>(), master = op.master.as<float>(),
           rounded = op.rounded.as<float>()](int64_t at, int64_t i) {
        master[at] = rule.updated(master[at], x[i]);
        if (rounded != nullptr)
          rounded[at] = from_bf16(to_bf16_stochastic(master[at], rule.rounding.bits16(at)));
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", muon, {"rounded", "offset", "rows", "cols", "settings", "shared", "clock"})});
});

}  // namespace
}  // namespace kiln::cpu
