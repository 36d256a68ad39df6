#include "lab/cases/maker.h"
#include "ops/quantized_matmul.h"

namespace kiln::lab {
namespace {

template <Quantization Format>
Dequantize dequantize(Maker& m) {
  const Shape shape{m.outputs(Projection::kUp), round_up(m.s.channels, kQuantizationBlock)};
  return {m.quantized(shape.size(), Format), m.blank(shape)};
}

/// With a row for each sequence, as in decoding.
template <Quantization Format, bool Adds>
QuantizedMatmul multiply_codes(Maker& m) {
  const int64_t inputs = round_up(m.s.channels, kQuantizationBlock);
  const int64_t outputs = m.outputs(Projection::kQkv);
  return {{m.normal({m.s.batch, inputs}),
           {},
           Adds ? m.normal({outputs}) : Tensor(),
           m.normal({m.s.batch, outputs}),
           Adds},
          m.quantized(outputs * inputs, Format, 0.01F)};
}

const Registration<Case> kCases([] {
  using enum Quantization;
  return std::vector{make_case(dequantize<kNf4>, "nf4"),
                     make_case(dequantize<kFp8>, "fp8"),
                     make_case(dequantize<kInt4>, "int4"),
                     make_case(dequantize<kInt8>, "int8"),
                     make_case(multiply_codes<kNf4, true>, "nf4"),
                     make_case(multiply_codes<kFp8, false>, "fp8"),
                     make_case(multiply_codes<kInt4, false>, "int4"),
                     make_case(multiply_codes<kInt8, false>, "int8")};
});

}  // namespace
}  // namespace kiln::lab
