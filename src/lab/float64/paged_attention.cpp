#include "ops/paged_attention.h"

#include "core/fp8.h"
#include "core/host_tensor.h"
#include "lab/float64/arithmetic.h"
#include "ops/decode.h"
#include "ops/qk_norm.h"
#include "ops/rope.h"

namespace kiln::lab::float64 {
namespace {

/// To the working precision and then to FP8, whose steps are too wide to count as an error in y.
void round_for_cache(std::span<double> values, const PagedAttention& op) {
  const Tensor given = host_tensor({std::ssize(values)});
  std::ranges::transform(values, given.as<float>(),
                         [](double value) { return static_cast<float>(value); });
  const Tensor rounded = with_dtype(with_dtype(given, op.qkv.dtype()), DType::kF32);
  const Fp8Format format = Fp8Format::of(op.cache.dtype());
  std::ranges::transform(elements<float>(rounded), values.begin(),
                         [&](float value) { return format.decode(format.encode(value)); });
}

/// Each row's pages are laid end to end, which makes it a row of `decode_attention`.
void compute(const PagedAttention& op, Values& v) {
  const int64_t width = op.cache.cols();
  const int64_t page_size = op.cache.shape()[1];
  const auto cached = [&](int64_t row, int64_t t) {
    const int64_t page = whole(v["page_tables"][row * op.page_tables.cols() + t / page_size]);
    return v["cache"].begin() + (page * page_size + t % page_size) * width;
  };
  for (int64_t row = 0; row < op.y.rows(); ++row) {
    const std::span newest = std::span(v["qkv"]).subspan((row + 1) * op.qkv.cols() - width, width);
    if (is_fp8(op.cache.dtype())) round_for_cache(newest, op);
    std::ranges::copy(newest, cached(row, whole(v["positions"][row])));
  }
  for (int64_t row = 0; row < op.y.rows(); ++row) {
    const auto qkv = v["qkv"].begin() + row * op.qkv.cols();
    Values one{{"qkv", Vector(qkv, qkv + op.qkv.cols())},
               {"positions", {v["positions"][row]}},
               {"sinks", v["sinks"]},
               {"y", Vector(op.y.cols())}};
    for (int64_t t = 0; t <= whole(v["positions"][row]); ++t)
      std::copy_n(cached(row, t), width, std::back_inserter(one["cache"]));
    apply_in_float64(DecodeAttention{{}, {}, op.cache.slice(0, 1), {}, op.shape, op.sinks}, one);
    std::ranges::copy(one["y"], v["y"].begin() + row * op.y.cols());
  }
}

void compute(const PagedDecodeAttention& op, Values& v) {
  const PagedAttention& plain = op.plain;
  if (op.q_weight) {
    Values norm = v;
    norm["rstd"] = Vector(plain.qkv.rows() * (plain.shape.heads + plain.shape.kv_heads));
    apply_in_float64(QkNorm{.qkv = plain.qkv, .shape = plain.shape, .epsilon = op.epsilon}, norm);
    v["qkv"] = norm["y"];
  }
  if (op.frequencies)
    apply_in_float64(Rope{plain.qkv, plain.positions, op.frequencies, plain.shape, op.factor}, v);
  compute(plain, v);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<PagedAttention>(compute), reference<PagedDecodeAttention>(compute)};
});

}  // namespace

}  // namespace kiln::lab::float64
