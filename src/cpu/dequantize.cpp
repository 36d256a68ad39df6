#include "ops/dequantize.h"

#include "core/fp8.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool dequantize(Call& call, const Dequantize& op) {
  if (call.dry()) return true;
  std::array<float, 256> e4m3{};
  for (int code = 0; op.fp8 && code < 256; ++code)
    e4m3.at(code) = Fp8Format::of(DType::kE4M3).decode(code);
  const auto* codes = op.codes.as<uint8_t>();
  const auto* scales = op.scales.as<float>();
  auto* y = op.y.as<float>();
  for_pieces(op.y.size(), kPiece, [&](int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i += 2) {
      const float scale = scales[i / kQuantizationBlock];
      y[i] = scale * (op.fp8 ? e4m3[codes[i]] : kNf4Levels[codes[i / 2] / 16]);
      y[i + 1] = scale * (op.fp8 ? e4m3[codes[i + 1]] : kNf4Levels[codes[i / 2] % 16]);
    }
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", dequantize, {"fp8"})});
});

}  // namespace

}  // namespace kiln::cpu
