#pragma once

#include "ops/executor.h"
#include "ops/fp8.h"

namespace kiln {

/// The unfused form of an op that ends in a cast. It runs the plain op, with scratch for its
/// `Output` if that is not kept, and casts the result.
template <class Fp8Op, auto Output, auto ShapedLike>
bool then_cast(Call& call, const Fp8Op& op) {
  auto plain = op.plain;
  const Tensor& like = plain.*ShapedLike;
  if (!(plain.*Output)) plain.*Output = call.scratch(like.shape(), like.dtype());
  call.executor().run(plain);
  call.executor().run(Fp8Cast{plain.*Output, op.cast});
  return true;
}

}  // namespace kiln
