#include "ops/expert_rows.h"
#include "core/host_tensor.h"
#include "cpu/simd.h"

namespace kiln::cpu {
namespace {

bool group_picks(Call& call, const GroupPicks& op) {
  if (call.dry()) return true;
  const std::span<int32_t> picks = elements<int32_t>(op.picks);
  const std::span<int32_t> starts = elements<int32_t>(op.starts);
  std::ranges::fill(starts, 0);
  for (const int32_t expert : picks) ++starts[expert + 1];
  for (std::size_t e = 1; e < starts.size(); ++e)
    starts[e] = starts[e - 1] + static_cast<int32_t>(round_up(starts[e], op.granule));
  std::vector<int32_t> next(starts.begin(), starts.end());
  std::ranges::fill(elements<int32_t>(op.sources), kIdleRow);
  for (int32_t pick = 0; pick < std::ssize(picks); ++pick) {
    const int32_t row = op.places.as<int32_t>()[pick] = next[picks[pick]]++;
    op.sources.as<int32_t>()[row] = pick;
  }
  return true;
}

bool gather_rows(Call& call, const GatherRows& op) {
  if (call.dry()) return true;
  const int64_t cols = op.y.cols();
  for_pieces(op.y.rows(), 1, [&](int64_t row, int64_t) {
    const int32_t source = op.sources.as<int32_t>()[row];
    float* to = op.y.as<float>() + row * cols;
    source == kIdleRow ? std::fill_n(to, cols, 0.0F)
                       : std::copy_n(op.x.as<float>() + source / op.picks * cols, cols, to);
  });
  return true;
}

bool combine_rows(Call& call, const CombineRows& op) {
  if (call.dry()) return true;
  const int64_t cols = op.y.cols();
  const int64_t picks = op.places.cols();
  for_pieces(op.y.rows(), 1, [&](int64_t token, int64_t) {
    float* to = op.y.as<float>() + token * cols;
    op.addend ? std::copy_n(op.addend.as<float>() + token * cols, cols, to)
              : std::fill_n(to, cols, 0.0F);
    for (int64_t pick = token * picks; pick < (token + 1) * picks; ++pick)
      add_to(to, op.x.as<float>() + op.places.as<int32_t>()[pick] * cols, cols);
    const GatedBias& gated = op.gated;
    for (int64_t pick = token * picks; gated.bias && pick < (token + 1) * picks; ++pick) {
      const float* bias = gated.bias.as<float>() + gated.picks.as<int32_t>()[pick] * cols;
      const float gate = gated.gates.as<float>()[pick];
      for (int64_t i = 0; i < cols; ++i) to[i] += gate * bias[i];
    }
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", group_picks, {"granule"}), variant("cpu", gather_rows, {"picks"}),
                  variant("cpu", combine_rows, {"addend", "bias", "picks", "gates"})});
});

}  // namespace
}  // namespace kiln::cpu
