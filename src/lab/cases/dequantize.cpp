#include "ops/dequantize.h"
#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

template <bool Fp8>
Dequantize dequantize(Maker& m) {
  const Shape shape{m.outputs(Projection::kUp), round_up(m.s.channels, kQuantizationBlock)};
  const Tensor codes = host_tensor({Fp8 ? shape.size() : shape.size() / 2}, DType::kU8);
  const Random random = m.next_random();
  uint64_t index = 0;
  for (uint8_t& code : elements<uint8_t>(codes)) {
    code = static_cast<uint8_t>(random.bits(index++));
    if (Fp8 && code % 0x80 == 0x7f) --code;  // That would be NaN.
  }
  return {m.upload(codes), m.normal({shape.size() / kQuantizationBlock}, 0.2F, 1), m.blank(shape),
          Fp8};
}

/// The forward pass takes a weight's rows, and the backward pass its columns.
template <bool Fp8, bool Forward>
Fp8Dequantize to_fp8(Maker& m) {
  Dequantize plain = dequantize<Fp8>(m);
  Fp8Tensor cast = m.cast(plain.y.shape(), DType::kE4M3);
  cast.scale = m.scale(0.25F);  // The codes take all of E4M3's range.
  cast.interleaved = false;
  plain.y = (Forward ? cast.columns : cast.rows) = {};
  return {plain, cast};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(dequantize<false>, "nf4"), make_case(dequantize<true>, "fp8"),
                     make_case(to_fp8<true, true>, "fp8"),
                     make_case(to_fp8<true, false>, "fp8, transposed"),
                     make_case(to_fp8<false, true>, "nf4")};
});

}  // namespace

}  // namespace kiln::lab
