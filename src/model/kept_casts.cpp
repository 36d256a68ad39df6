#include "model/kept_casts.h"

namespace kiln {
namespace {

template <class AnyWeights, class Visit>
void for_frozen_matrices(AnyWeights& w, const Visit& visit) {
  for (auto& block : w.blocks) {
    for (auto* linear : {&block.attention.qkv, &block.attention.proj, &block.delta.in,
                         &block.delta.out, &block.mlp.up, &block.mlp.down}) {
      if (linear->is_base && linear->matrix.fp8) visit(linear->matrix);
    }
  }
}

}  // namespace

void allocate_kept_casts(const Executor& executor, Weights& w) {
  for_frozen_matrices(w, [&](Matrix& matrix) {
    const Shape shape = matrix.shape();
    matrix.kept_columns = executor.allocate({shape[1], shape[0]}, DType::kE4M3);
  });
}

void fill_kept_casts(Executor& executor, const Weights& w) {
  for_frozen_matrices(w, [&](const Matrix& matrix) {
    Fp8Tensor cast = matrix.fp8.cast_at(Fp8State::kWeight);
    cast.columns = matrix.kept_columns;
    if (cast.columns) cast_with_own_scale(executor, matrix.weight.value, cast);
  });
}

}  // namespace kiln
