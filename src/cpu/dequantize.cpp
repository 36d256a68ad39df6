#include "cpu/dequantize.h"

#include "core/fp8.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool dequantize(Call& call, const Dequantize& op) {
  if (call.dry()) return true;
  const Quantization format = op.weights.format;
  const auto* codes = op.weights.codes.as<uint8_t>();
  const auto* scales = op.weights.scales.as<float>();
  auto* y = op.y.as<float>();
  for_pieces(op.y.size(), kPiece, [&](int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i += kQuantizationBlock)
      decode_weights(format, codes + code_bytes(i, format), scales[i / kQuantizationBlock],
                     {y + i, kQuantizationBlock});
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", dequantize, {"format"})});
});

}  // namespace

void decode_weights(Quantization format, const uint8_t* codes, float scale,
                    std::span<float> weights) {
  static const std::array<float, 256> e4m3 = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < 256; ++code)
      values.at(code) = Fp8Format::of(DType::kE4M3).decode(code);
    return values;
  }();
  if (has_four_bits(format)) {
    for (std::size_t i = 0; i < weights.size(); i += 2) {
      weights[i] = scale * levels_of(format)[codes[i / 2] / 16];
      weights[i + 1] = scale * levels_of(format)[codes[i / 2] % 16];
    }
    return;
  }
  for (float& weight : weights) {
    const uint8_t code = *codes++;
    weight = scale * (format == Quantization::kFp8 ? e4m3[code]
                                                   : static_cast<float>(static_cast<int8_t>(code)));
  }
}

}  // namespace kiln::cpu
