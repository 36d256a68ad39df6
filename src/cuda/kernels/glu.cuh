#pragma once

#include "cuda/kernels/swiglu.cuh"
#include "ops/expert_activation.h"

namespace kiln::cuda {

/// A Glu's value, and its slopes by its two inputs, for results of type T.
template <class T>
struct GluPoint {
  __device__ GluPoint(const Glu& glu, float gate, float up) {
    if (glu.gelu) {
      take(SwigluPoint<T, true>(gate, up));
    } else if (glu.limit == 0) {
      take(SwigluPoint<T>(gate, up));
    } else {
      // g · σ(s · g) is silu(s · g) / s.
      take(SwigluPoint<T>(Glu::kSlope * fminf(gate, glu.limit),
                          fminf(fmaxf(up, -glu.limit), glu.limit) + 1));
      y *= 1 / Glu::kSlope;
      dgate = gate <= glu.limit ? dgate : 0;
      dup = fabsf(up) <= glu.limit ? dup * (1 / Glu::kSlope) : 0;
    }
  }

  float y, dgate, dup;

 private:
  template <class Point>
  __device__ void take(const Point& point) {
    y = point.y();
    dgate = point.dgate(1);
    dup = point.dup(1);
  }
};

}  // namespace kiln::cuda
