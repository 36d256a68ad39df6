#include "ops/quantized_matmul.h"
#include "ops/executor.h"

namespace kiln {
namespace {

template <class Quantized>
bool dequantize_then_multiply(Call& call, const Quantized& op) {
  auto plain = op.plain;
  const int64_t inputs = plain.x.cols();
  plain.weight = call.scratch({op.weights.size() / inputs, inputs}, op.weights.scales.dtype());
  call.executor().run(Dequantize{op.weights, plain.weight});
  call.executor().run(plain);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kUnfused,
      {variant("unfused", dequantize_then_multiply<QuantizedMatmul>, {kPassedOn}),
       variant("unfused", dequantize_then_multiply<QuantizedExpertMatmul>, {kPassedOn})});
});

}  // namespace
}  // namespace kiln
