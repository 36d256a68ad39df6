#include "ops/preference.h"
#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

/// Pairs of 2 to 80 tokens, whose sides take turns. A row's last pair may have one more.
template <PreferenceKind Kind>
PreferenceWeights weigh_pairs(Maker& m) {
  const Shape shape{m.s.batch, std::max<int64_t>(m.s.seq, 2)};
  const Tensor starts = host_tensor(shape, DType::kI32);
  const Tensor sides = host_tensor(shape);
  const Random random = m.next_random();
  for (int64_t first = 0, length = 0; first < shape.size(); first += length) {
    const int64_t left = shape[1] - first % shape[1];
    length = 2 + static_cast<int64_t>(random.bits(first) % 79);
    if (length + 1 >= left) length = left;
    std::fill_n(starts.as<int32_t>() + first, length, first % shape[1]);
    for (int64_t i = 0; i < length; ++i)
      sides.as<float>()[first + i] = (i % 2 == 0 ? 2.0F : -2.0F) / static_cast<float>(length);
  }
  return {
      m.normal(shape, 0.3F, 2, DType::kF32),
      m.normal(shape, 0.01F, 0, DType::kF32),
      {m.upload(starts), m.upload(sides), m.normal(shape, 0.2F, 0, DType::kF32), m.uniform(shape)},
      m.blank(shape, DType::kF32),
      {Kind, 0.7F, Kind == PreferenceKind::kSimpo ? 0.4F : 0}};
}

const Registration<Case> kCases([] {
  using enum PreferenceKind;
  return std::vector{
      make_case(weigh_pairs<kDpo>, "dpo"),     make_case(weigh_pairs<kIpo>, "ipo"),
      make_case(weigh_pairs<kSimpo>, "simpo"), make_case(weigh_pairs<kOrpo>, "orpo"),
      make_case(weigh_pairs<kKto>, "kto"),     make_case(weigh_pairs<kSampled>, "grpo")};
});

}  // namespace
}  // namespace kiln::lab
