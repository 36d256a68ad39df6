#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace kiln::cpu {

bool bias_grad(Call& call, const BiasGrad& op) {
  if (call.dry()) return true;
  const auto* dy = op.dy.as<float>();
  auto* dbias = op.dbias.as<float>();
  const int64_t rows = op.dy.rows();
  const int64_t cols = op.dy.cols();
  for_pieces(cols, kColumnPiece, [&](int64_t first, int64_t count) {
    if (!op.accumulate) std::fill_n(dbias + first, count, 0.0F);
    for (int64_t row = 0; row < rows; ++row) add_to(dbias + first, dy + row * cols + first, count);
  });
  return true;
}

}  // namespace kiln::cpu
