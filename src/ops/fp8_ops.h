#pragma once

// The ops of training in FP8. A tensor is cast with a factor that was chosen beforehand, from the
// largest magnitudes of earlier steps, so the kernel that makes the tensor can cast it at once.

#include "ops/model_ops.h"

namespace kiln {

/// What is kept for each tensor that is cast. An op's `scale` is one of these, as four fp32.
struct Fp8Scale {
  float inverse = 1;  ///< First, since cuBLASLt wants it aligned.
  float factor = 1;   ///< A power of two, so that scaling rounds nothing.
  float peak = 0;     ///< The largest magnitude of late.
  float unused = 0;
};
inline constexpr int64_t kScaleFloats = sizeof(Fp8Scale) / sizeof(float);

/// Hopper's matmuls leave a thread rows i and i + 8 of each 16, and a sum over rows may go in any
/// order. So a transposed activation has those side by side: 0, 8, 1, 9 and so on. Rows after the
/// last whole 16 stay in place.
KILN_HOST_DEVICE constexpr int64_t interleaved_place(int64_t row, int64_t rows) {
  return row >= rows / 16 * 16 ? row : row / 16 * 16 + row % 8 * 2 + row % 16 / 8;
}

/// A matrix times its scale's factor, rounded to FP8, or to the largest value if it is beyond that.
/// FP8 matmuls sum only along rows, so `rows` has the matrix and `columns` its transpose. Either is
/// optional in Quantize. `seen` (one fp32) rises to the largest magnitude before scaling.
struct Fp8Tensor {
  Tensor rows, columns, scale, seen;
  bool interleaved = true;  ///< See `interleaved_place`.

  explicit operator bool() const { return static_cast<bool>(scale); }
  Operands after(Operands others) {
    others.insert(others.end(), {in("scale", scale), out("rows", rows), out("columns", columns),
                                 out("seen", seen, true)});
    return others;
  }
};

/// a · bᵀ, with both scales undone. b is E4M3.
struct Fp8Product {
  Tensor a, a_scale, b, b_scale;

  /// The tensor cores add FP8 products in only 14 bits. A sum longer than this moves to fp32 after
  /// each 128 terms.
  static constexpr int64_t kLongestQuickSum = 8192;

  Operands after(Operands others) {
    others.insert(others.end(),
                  {in("a", a), in("a_scale", a_scale), in("b", b), in("b_scale", b_scale)});
    return others;
  }
};

struct Fp8Cast {
  static constexpr std::string_view kName = "fp8_cast";
  Tensor x;
  Fp8Tensor cast;
  Operands operands() { return cast.after({in("x", x)}); }
};

/// y = product + bias (optional). It serves the forward pass and both gradients.
struct Fp8Matmul {
  static constexpr std::string_view kName = "fp8_matmul";
  Fp8Product product;
  Tensor bias, y;
  bool accumulate = false;
  Operands operands() { return product.after({in("bias", bias), out("y", y, accumulate)}); }
};

/// LinearGelu, with y as a cast.
struct Fp8MatmulGelu {
  static constexpr std::string_view kName = "fp8_matmul_gelu";
  Fp8Product product;
  Tensor bias, pre;
  Fp8Tensor cast;
  Operands operands() { return cast.after(product.after({in("bias", bias), out("pre", pre)})); }
};

/// LinearGeluBackward, with dpre as a cast.
struct Fp8MatmulGeluBackward {
  static constexpr std::string_view kName = "fp8_matmul_gelu_backward";
  Fp8Product product;
  Tensor pre, dbias;
  Fp8Tensor cast;
  bool accumulate = false;
  Operands operands() {
    return cast.after(product.after({in("pre", pre), out("dbias", dbias, accumulate)}));
  }
};

/// The cast takes the place of y.
struct Fp8LayerNorm {
  static constexpr std::string_view kName = "fp8_layernorm";
  LayerNorm plain;
  Fp8Tensor cast;
  Operands operands() { return cast.after(plain.operands()); }
};

/// The cast is of dx, which is stored too, for the residual stream.
struct Fp8LayerNormBackward {
  static constexpr std::string_view kName = "fp8_layernorm_backward";
  LayerNormBackward plain;
  Fp8Tensor cast;
  Operands operands() { return cast.after(plain.operands()); }
};

/// The cast takes the place of dqkv.
struct Fp8AttentionBackward {
  static constexpr std::string_view kName = "fp8_attention_backward";
  AttentionBackward plain;
  Fp8Tensor cast;
  Operands operands() { return cast.after(plain.operands()); }
};

/// For each of the S `scales`: peak ← max(keep · peak, the finite values in its column of `seen`),
/// which is (ranks, S). Its factor then brings the peak into [64, 128), or is 1 if there is none.
/// That leaves room to grow 3.5 times in E4M3, and 448 times in E5M2.
struct Fp8Rescale {
  static constexpr std::string_view kName = "fp8_rescale";
  Tensor seen, scales;
  float keep = 0;
  Operands operands() { return {in("seen", seen), out("scales", scales, true)}; }
};

}  // namespace kiln
