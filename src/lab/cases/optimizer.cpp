#include "core/host_tensor.h"
#include "lab/cases/maker.h"
#include "model/parameter_table.h"
#include "ops/global_norm.h"
#include "ops/muon.h"
#include "ops/outlier_check.h"

namespace kiln::lab {
namespace {

Shape all_parameters(const CaseShape& s) {
  const Config config{.layers = s.layers,
                      .heads = s.heads,
                      .channels = s.channels,
                      .context = s.seq,
                      .vocab = s.vocab,
                      .kv_heads = s.kv_heads,
                      .head_size = s.head_size,
                      .mlp = s.mlp};
  return {ParameterTable(config).trainable.size()};
}

GlobalNorm global_norm(Maker& m) {
  return {m.gradient(all_parameters(m.s)), m.blank({1}, DType::kF32)};
}

/// With `Narrow`, the state is in the working precision.
template <bool Narrow>
AdamW adamw(Maker& m) {
  const DType state = Narrow ? m.s.dtype : DType::kF32;
  const Shape flat = all_parameters(m.s);
  const Tensor decays = host_tensor({flat.size() / kParameterGranule}, DType::kU8);
  for (int64_t i = 0; i < decays.size(); i += 2) decays.as<uint8_t>()[i] = 1;
  return {.grad = m.gradient(flat),
          .norm = m.normal({1}, 0, 2, DType::kF32),
          .decays = m.upload(decays),
          .m = m.normal(flat, 1, 0, state),
          .v = m.normal(flat, 0.1F, 1, state),
          .master = m.normal(flat, 0.02F, 0, state),
          .rounded = m.s.dtype != state ? m.blank(flat) : Tensor(),
          .clock = &kClock};
}

AdamW adamw_at_own_rate(Maker& m) {
  AdamW op = adamw<false>(m);
  op.rate_factor = 30;
  return op;
}

AdamW adamw_on_a_part(Maker& m) {
  AdamW op = adamw<true>(m);
  op.first = op.master.size();
  op.whole = 3 * op.first;
  return op;
}

/// The weights are small beside the update, so that a wrong update shows.
template <Projection Which>
Muon muon(Maker& m) {
  const int64_t rows = m.outputs(Which);
  const int64_t cols = m.inputs(Which);
  const Shape layers{std::max<int64_t>(m.s.layers, 2), rows * cols + 2 * kParameterGranule};
  return {.grad = m.gradient(layers),
          .norm = m.normal({1}, 0, 2, DType::kF32),
          .m = m.normal(layers, 0.1F, 0, DType::kF32),
          .master = m.normal(layers, 0.001F, 0, DType::kF32),
          .rounded = m.s.dtype == DType::kBF16 ? m.normal(layers, 0.001F) : Tensor(),
          .offset = kParameterGranule,
          .rows = rows,
          .cols = cols,
          .shared = {.weight_decay = 30},
          .clock = &kClock};
}

OutlierCheck outlier_check(Maker& m) {
  const Shape tokens{m.s.batch, m.s.seq};
  const float share = 1 / static_cast<float>(tokens.size());
  return {.losses = m.normal(tokens, 1, 4, DType::kF32),
          .loss_weights = m.normal(tokens, share / 8, share, DType::kF32),
          .norm = m.normal({1}, 0, 2, DType::kF32),
          .windows = m.normal({2, kOutlierWindow}, 1, 1, DType::kF32),
          .count = m.counts(1, kOutlierWindow + 5),
          .z = m.blank({2}, DType::kF32),
          .checked_norm = m.blank({1}, DType::kF32)};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(global_norm),
                     make_case(adamw<false>),
                     make_case(adamw<true>, "no master copy"),
                     make_case(adamw_at_own_rate, "a rate of its own"),
                     make_case(adamw_on_a_part, "a part"),
                     make_case(muon<Projection::kQkv>, "qkv"),
                     make_case(muon<Projection::kDown>, "down"),
                     make_case(outlier_check)};
});

}  // namespace
}  // namespace kiln::lab
