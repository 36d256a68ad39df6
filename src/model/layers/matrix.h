#pragma once

#include "model/layers/ops.h"
#include "model/quantize.h"

namespace kiln {

/// A weight (outputs, inputs) on the device, however it is stored. It knows nothing of adapters.
struct Matrix {
  Param weight{};
  QuantizedMatrix quantized{};  ///< In FP8 or 4 bits, in the place of `weight`.
  Fp8State fp8{};               ///< By Site. It is empty unless training multiplies in FP8.
  Tensor dithered_scale{};      ///< For the forward pass in FP8. See Fp8Dither.
  Tensor kept_columns{};  ///< Its cast for the backward pass, if that is kept. See kept_casts.h.

  [[nodiscard]] Shape shape() const { return quantized ? quantized.shape : weight.value.shape(); }
};

/// The matrix in the working precision. A quantised one is expanded into a temporary.
[[nodiscard]] Tensor dequantized(Ops& op, const Matrix& w);

/// Whether this pass hands the matmul the codes of a quantised matrix, and not their expansion.
[[nodiscard]] bool multiplies_codes(const Ops& op, const Matrix& w);
/// The op Matmul, for a matrix in any storage.
void multiply(Ops& op, const Tensor& x, const Matrix& w, const Tensor& bias, const Tensor& y,
              bool accumulate);

/// Starts the matrix's gradient, dyᵀ · x, on the side stream, unless it is frozen.
void weight_grad(Ops& op, const Matrix& w, const Tensor& dy, const Tensor& x);

// The factors of a matmul in FP8. A weight is small beside the activations, so each use casts it
// anew, unless the cast is kept.

/// x · wᵀ. Only the columns of x's cast stay in it, for the weight's gradient.
[[nodiscard]] Fp8Product forward_product(Ops& op, MatmulInput& x, const Matrix& w);
/// Starts the weight's gradient on the side stream, and returns dy · w.
[[nodiscard]] Fp8Product backward_product(Ops& op, const Fp8Tensor& dy, const Fp8Tensor& x,
                                          const Matrix& w);
/// Room for the cast of x that `frozen_product` takes.
[[nodiscard]] Fp8Tensor frozen_operand(Ops& op, const Tensor& x, const Matrix& w, bool is_gradient);
/// x · wᵀ for a frozen matrix, which may be quantised, or x · w if x is a gradient.
[[nodiscard]] Fp8Product frozen_product(Ops& op, const Fp8Tensor& x, const Matrix& w,
                                        bool is_gradient);
/// `frozen_product` for an x that is not yet cast.
[[nodiscard]] Fp8Product frozen_product(Ops& op, const Tensor& x, const Matrix& w,
                                        bool is_gradient);

}  // namespace kiln
