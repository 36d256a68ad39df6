#include <cmath>
#include "core/host_tensor.h"
#include "lab/cases/maker.h"
#include "ops/cross_entropy.h"
#include "ops/decode_experts.h"
#include "ops/expert_matmul.h"
#include "ops/quantized_matmul.h"

namespace kiln::lab {
namespace {

constexpr int64_t kRank = 16;

/// Which family's routing and activation a case has.
enum class Style : uint8_t { kQwen, kGemma, kGptOss };

/// Uneven routes: later experts are picked less, and if it can be spared, the second is never
/// picked.
Tensor logits_of(Maker& m, int64_t tokens) {
  const int64_t experts = m.s.experts;
  const Tensor host = host_tensor({tokens, experts});
  fill_normal(host.as<float>(), host.size(), 1, m.next_random());
  for (int64_t i = 0; i < host.size(); ++i)
    host.as<float>()[i] -=
        i % experts == 1 ? 12 : static_cast<float>(i % experts) / static_cast<float>(experts);
  return m.upload(host);
}

RoutingRule rule_of(Maker& m, Style style) {
  if (style == Style::kGemma) return {{}, m.norm_weight(m.s.experts), 0.75F, true};
  return style == Style::kGptOss
             ? RoutingRule{.bias = m.normal({m.s.experts}, 0.2F), .renormalise = true}
             : RoutingRule();
}

Glu glu_of(Style style) { return {style == Style::kGemma, style == Style::kGptOss ? 1.7F : 0}; }

template <Style Which = Style::kQwen>
Route route(Maker& m) {
  const Shape picks{m.s.batch * m.s.seq, m.s.picks};
  const Tensor logits = logits_of(m, picks[0]);
  return {logits,
          rule_of(m, Which),
          m.blank(logits.shape(), DType::kF32),
          m.blank(picks, DType::kI32),
          m.blank(picks, DType::kF32),
          Which == Style::kGptOss ? m.blank(logits.shape()) : Tensor()};
}

template <bool Packed>
MarkCounted mark_counted(Maker& m) {
  const Tensor targets = host_tensor({m.s.batch, m.s.seq}, DType::kI32);
  const Random random = m.next_random();
  for (int64_t i = 1; i < targets.size(); ++i)
    targets.as<int32_t>()[i] = random.uniform(i) < 0.3 ? 0 : kNoTarget;
  return {m.upload(targets), Packed ? m.sequence_starts() : Tensor(),
          m.blank(targets.shape(), DType::kF32)};
}

TallyRoutes tally_routes(Maker& m) {
  const Route routes = m.ran(route(m));
  const Tensor copies = host_tensor({routes.picks.rows()});
  for (int64_t i = 0; i < copies.size(); ++i)
    copies.as<float>()[i] = static_cast<float>((i + 1) % 3);
  return {routes.probabilities, routes.picks, m.upload(copies),
          m.blank({2, m.s.experts}, DType::kF32), m.uniform({m.s.experts})};
}

template <Style Which>
RouteBackward route_backward(Maker& m) {
  const Route op = m.ran(route<Which>(m));
  const Shape all = op.logits.shape();
  // With so few picks in the pool, the balancing loss's gradient is as large as the gates'.
  const Balance balance =
      Which == Style::kGemma
          ? Balance()
          : Balance{m.uniform({m.s.experts}), m.ran(mark_counted<false>(m)).counted, 0.5F};
  return {op.probabilities,
          op.picks,
          m.normal(op.gates.shape(), 1, 0, DType::kF32),
          op.spread ? m.normal(all) : Tensor(),
          op.rule,
          balance,
          m.blank(all),
          op.rule.scales ? m.blank(all) : Tensor()};
}

/// Routes, in groups. The CPU's cases have idle rows too.
struct Routed {
  explicit Routed(Maker& m)
      : routes(m.ran(route(m))), groups(Groups::on(m.executor(), m.s.experts)) {
    groups.granule = std::max<int64_t>(groups.granule, 3);
    order = m.ran(
        GroupPicks{routes.picks, groups.starts, m.blank(routes.picks.shape(), DType::kI32),
                   m.blank({groups.rows_for(routes.picks.size())}, DType::kI32), groups.granule});
  }
  [[nodiscard]] Shape rows(int64_t cols) const { return {order.sources.size(), cols}; }

  Route routes;
  Groups groups;
  GroupPicks order;
};

GroupPicks group_picks(Maker& m) { return Routed(m).order; }

GatherRows gather_rows(Maker& m) {
  const Routed r(m);
  return {m.normal(m.activation(m.s.channels)), r.order.sources, m.blank(r.rows(m.s.channels)),
          m.s.picks};
}

template <bool Adds>
CombineRows combine_rows(Maker& m) {
  const Routed r(m);
  const Shape y = m.activation(m.s.channels);
  return {m.normal(r.rows(m.s.channels)), r.order.places, Adds ? m.normal(y) : Tensor(), m.blank(y),
          GatedBias::of(Adds ? m.normal({m.s.experts, m.s.channels}) : Tensor(), r.routes.picks,
                        r.routes.gates)};
}

/// An expert's matrices: its two own, and the two of an adapter on the first.
enum class Which : uint8_t { kUp, kDown, kA, kB };

/// Outputs and inputs.
std::pair<int64_t, int64_t> sides_of(const Maker& m, Which which) {
  const std::array<std::pair<int64_t, int64_t>, 4> all{{{2 * m.expert_width, m.s.channels},
                                                        {m.s.channels, m.expert_width},
                                                        {kRank, m.s.channels},
                                                        {2 * m.expert_width, kRank}}};
  return all.at(static_cast<std::size_t>(which));
}

template <Which Matrix, bool IsGradient, bool Adapted = false>
ExpertMatmul matmul(Maker& m) {
  const Routed r(m);
  const auto [outputs, inputs] = sides_of(m, Matrix);
  const LowRankTerm term = !Adapted
                               ? LowRankTerm()
                               : LowRankTerm{m.normal(r.rows(kRank)),
                                             IsGradient ? m.matrix(m.s.experts * kRank, inputs)
                                                        : m.matrix(m.s.experts * outputs, kRank)};
  return {m.normal(r.rows(IsGradient ? outputs : inputs)),
          m.matrix(m.s.experts * outputs, inputs),
          term,
          r.groups,
          m.normal(r.rows(IsGradient ? inputs : outputs), 0.01F),
          IsGradient,
          Matrix >= Which::kA ? 1.5F : 1};
}

QuantizedExpertMatmul quantized_matmul(Maker& m) {
  m.s.channels = round_up(m.s.channels, kQuantizationBlock);
  ExpertMatmul plain = matmul<Which::kUp, false, true>(m);
  const int64_t count = std::exchange(plain.weight, {}).size();
  return {plain, m.quantized(count, Quantization::kNf4, 0.1F)};
}

template <bool IsGradient, bool Adapted>
Fp8ExpertMatmul fp8_matmul(Maker& m) {
  const ExpertMatmul op = matmul<Which::kUp, IsGradient, Adapted>(m);
  Fp8Product product =
      m.product(op.x.shape(), m.s.experts * op.y.cols(), IsGradient ? DType::kE5M2 : DType::kE4M3);
  if (IsGradient) product.b = product.b.reshape({op.weight.cols(), op.weight.rows()});
  return {product, op.term, op.groups, op.y, IsGradient};
}

template <Which Matrix>
ExpertWeightGrad weight_grad(Maker& m) {
  const Routed r(m);
  const auto [outputs, inputs] = sides_of(m, Matrix);
  return {m.normal(r.rows(outputs)), m.normal(r.rows(inputs)), r.groups,
          m.gradient({m.s.experts * outputs, inputs}), m.s.accumulate};
}

ExpertBiasGrad bias_grad(Maker& m) {
  const Routed r(m);
  return {m.normal(r.rows(2 * m.expert_width)), r.groups,
          m.gradient({m.s.experts, 2 * m.expert_width}), m.s.accumulate};
}

template <Style Kind>
ExpertActivation activation(Maker& m) {
  const Routed r(m);
  const int64_t width = m.expert_width;
  return {{m.normal(r.rows(2 * width), 2),
           Kind == Style::kGptOss ? m.normal({m.s.experts, 2 * width}) : Tensor(), r.routes.picks,
           r.routes.gates, r.order.sources, glu_of(Kind)},
          m.blank(r.rows(width))};
}

template <Style Kind>
ExpertActivationBackward activation_backward(Maker& m) {
  const ExpertActivation op = activation<Kind>(m);
  return {m.normal(op.y.shape()), op.hidden, m.blank(op.hidden.pre.shape()),
          m.blank(op.hidden.gates.shape(), DType::kF32), Kind == Style::kGemma ? Tensor() : op.y};
}

template <Style Kind>
DecodeExperts decode(Maker& m) {
  const CaseShape& s = m.s;
  const Shape x{s.batch, 1, s.channels};
  DecodeExperts op{.x = m.normal(x),
                   .logits = logits_of(m, s.batch),
                   .up = m.matrix(s.experts * 2 * m.expert_width, s.channels),
                   .down = m.matrix(s.experts * s.channels, m.expert_width),
                   .y = m.blank(x),
                   .rule = rule_of(m, Kind),
                   .glu = glu_of(Kind),
                   .picks = s.picks};
  if (Kind != Style::kGemma) {
    op.norm_weight = m.norm_weight(s.channels);
    op.epsilon = 0.01F;
  }
  if (Kind == Style::kQwen) op.addend = m.normal(x, 0.1F);
  if (Kind == Style::kGptOss) {
    op.up_bias = m.normal({s.experts, 2 * m.expert_width});
    op.down_bias = m.normal({s.experts, s.channels});
  }
  return op;
}

template <Style Kind>
void add_cases_of(std::string_view label, std::vector<Case>& cases) {
  cases.insert(cases.end(),
               {make_case(route<Kind>, label), make_case(route_backward<Kind>, label),
                make_case(activation<Kind>, label), make_case(activation_backward<Kind>, label),
                make_case(decode<Kind>, label)});
}

const Registration<Case> kCases([] {
  using enum Which;
  std::vector cases{make_case(mark_counted<false>),
                    make_case(mark_counted<true>, "packed"),
                    make_case(tally_routes),
                    make_case(group_picks),
                    make_case(gather_rows),
                    make_case(combine_rows<false>),
                    make_case(combine_rows<true>, "addend, bias"),
                    make_case(matmul<kUp, false>, "up"),
                    make_case(matmul<kDown, false, true>, "down, adapter"),
                    make_case(matmul<kDown, true>, "down, gradient"),
                    make_case(matmul<kUp, true, true>, "up, gradient, adapter"),
                    make_case(matmul<kA, false>, "A"),
                    make_case(matmul<kB, true>, "B, gradient"),
                    make_case(quantized_matmul),
                    make_case(fp8_matmul<false, false>),
                    make_case(fp8_matmul<false, true>, "adapter"),
                    make_case(fp8_matmul<true, true>, "gradient, adapter"),
                    make_case(weight_grad<kUp>, "up"),
                    make_case(weight_grad<kDown>, "down"),
                    make_case(weight_grad<kA>, "A"),
                    make_case(weight_grad<kB>, "B"),
                    make_case(bias_grad)};
  add_cases_of<Style::kQwen>("Qwen", cases);
  add_cases_of<Style::kGemma>("Gemma", cases);
  add_cases_of<Style::kGptOss>("gpt-oss", cases);
  return cases;
});

}  // namespace
}  // namespace kiln::lab
