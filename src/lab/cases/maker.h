#pragma once

// Each file in this folder registers the cases of one family of ops. Every setting that a variant
// handles needs a case, which a test checks.

#include <optional>

#include "core/random.h"
#include "lab/cases.h"
#include "ops/attention_shape.h"
#include "ops/dequantize.h"
#include "ops/fp8.h"
#include "ops/step_clock.h"

namespace kiln::lab {

inline constexpr StepClock kClock{.seed = 1, .step = 3, .learning_rate = 0.01F};

/// The linear layers of a block.
enum class Projection : uint8_t { kQkv, kProj, kUp, kDown };

/// Where the tokens of a paged cache stand.
struct PagedRows {
  static constexpr int64_t kPageSize = 16;
  Tensor positions, tables;
  int64_t pages;
};

/// Makes a case's tensors on the device.
class Maker {
 public:
  Maker(Executor& executor, const CaseShape& case_shape);

  [[nodiscard]] AttentionShape attention() const { return {s.heads, s.kv_heads, s.head_size}; }
  /// With several query heads for each key, even if the shape has only one.
  [[nodiscard]] AttentionShape grouped_attention() const;
  [[nodiscard]] int64_t inputs(Projection layer) const;
  [[nodiscard]] int64_t outputs(Projection layer) const;
  [[nodiscard]] Shape activation(int64_t width) const { return {s.batch, s.seq, width}; }
  [[nodiscard]] int64_t padded_vocab() const { return round_up(s.vocab, 128); }

  [[nodiscard]] Tensor blank(const Shape& shape, std::optional<DType> dtype = {}) const;
  [[nodiscard]] Tensor upload(const Tensor& host) const;
  Tensor normal(const Shape& shape, float deviation = 1, float mean = 0,
                std::optional<DType> dtype = {});
  /// In fp32, from 0 to 1.
  Tensor uniform(const Shape& shape);
  /// Whole numbers that fall from `highest` to no less than 0.
  [[nodiscard]] Tensor counts(int64_t size, int64_t highest) const;

  /// Whole numbers from `low` to `high`, as int32 or as bytes.
  Tensor integers(const Shape& shape, int64_t low, int64_t high, DType dtype = DType::kI32);

  /// A weight that keeps a deviation of 1.
  Tensor matrix(int64_t rows, int64_t cols);
  Tensor matrix(Projection layer) { return matrix(outputs(layer), inputs(layer)); }
  /// Any codes but NaN, with scales near `scale`.
  QuantizedWeights quantized(int64_t count, Quantization format, float scale = 1);
  Tensor norm_weight(int64_t size) { return normal({size}, 0.2F, 1, DType::kF32); }
  Tensor gradient(const Shape& shape) { return normal(shape, 1, 0, s.grad_dtype); }
  /// For rows of sequences of random lengths, from one token to most of a row.
  Tensor sequence_starts();
  /// B tokens near the end of T. Each `run` of them are neighbours in one sequence, whose pages are
  /// scattered.
  PagedRows paged_rows(int64_t run);

  [[nodiscard]] Tensor scale(float factor) const;
  /// Its factor keeps a case's values within the range of E4M3.
  Fp8Tensor cast(const Shape& shape, DType format);
  /// Its result has a deviation of about 1.
  Fp8Product product(const Shape& a, int64_t columns, DType format);

  /// Runs a forward op whose results a case needs.
  template <class TypedOp>
  TypedOp ran(const TypedOp& op) {
    executor_.run(op);
    return op;
  }

  [[nodiscard]] Executor& executor() const { return executor_; }
  Random next_random() { return {0, Purpose::kLab, 0, site_++}; }

  CaseShape s;  ///< With no size left at 0.
  int64_t expert_width;

 private:
  Executor& executor_;
  uint64_t site_ = 0;
};

template <class TypedOp>
Case make_case(TypedOp (*make)(Maker&), std::string_view label = "",
               std::string_view kernel = TypedOp::kName) {
  return {TypedOp::kName, kernel, label, [make](Executor& executor, const CaseShape& shape) -> Op {
            Maker maker(executor, shape);
            return make(maker);
          }};
}

}  // namespace kiln::lab
