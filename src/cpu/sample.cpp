#include "cpu/sample.h"

#include <cfloat>
#include <cmath>
#include <functional>

#include <algorithm>
#include <array>
#include <numeric>
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

class Distribution {
 public:
  Distribution(std::span<const float> logits, const Sampling& sampling)
      : logits_(logits),
        sampling_(sampling),
        likeliest_(std::max_element(logits.begin(), logits.end()) - logits.begin()) {}

  int64_t pick(float min_p, float draw, std::span<float> sorted) {
    if (sampling_.temperature == 0 || !std::isfinite(logits_[likeliest_])) return likeliest_;
    if (sampling_.top_k > 0 && sampling_.top_k < std::ssize(sorted)) keep_top_k(sorted);
    if (sampling_.top_p < 1) keep_top_p(sorted);
    if (min_p > 0)
      floor_ = std::max(floor_, logits_[likeliest_] + sampling_.temperature * std::log(min_p));
    double left = draw * mass();
    for (int64_t id = 0; id < std::ssize(logits_); ++id) {
      left -= weight(logits_[id]);
      if (left < 0) return id;
    }
    return likeliest_;
  }

 private:
  [[nodiscard]] double weight(float logit) const {
    return logit >= floor_ ? std::exp((logit - logits_[likeliest_]) / sampling_.temperature) : 0;
  }

  [[nodiscard]] double mass() const {
    double sum = 0;
    for (const float logit : logits_) sum += weight(logit);
    return sum;
  }

  void keep_top_k(std::span<float> sorted) {
    std::replace_copy_if(
        logits_.begin(), logits_.end(), sorted.begin(),
        [](float logit) { return std::isnan(logit); }, -FLT_MAX);
    const auto last = sorted.begin() + sampling_.top_k - 1;
    std::nth_element(sorted.begin(), last, sorted.end(), std::greater());
    floor_ = *last;
  }

  /// A flat distribution keeps most of its tokens, and sorting those would take longer than a small
  /// model does. So a histogram finds the bin where the mass runs out, and only that one is sorted.
  void keep_top_p(std::span<float> sorted) {
    constexpr std::size_t kBins = 2048;
    constexpr float kBinsPerNat = 128;
    const auto bin_of = [&](float logit) {
      const float below = (logits_[likeliest_] - logit) / sampling_.temperature;
      return static_cast<std::size_t>(std::min(below * kBinsPerNat, float{kBins - 1}));
    };
    std::array<double, kBins> masses{};
    for (const float logit : logits_) {
      if (logit >= floor_) masses[bin_of(logit)] += weight(logit);
    }
    std::partial_sum(masses.begin(), masses.end(), masses.begin());
    const double wanted = sampling_.top_p * masses.back();
    const std::size_t bin = std::ranges::lower_bound(masses, wanted) - masses.begin();
    const auto end = std::copy_if(logits_.begin(), logits_.end(), sorted.begin(), [&](float logit) {
      return logit >= floor_ && bin_of(logit) == bin;
    });
    std::sort(sorted.begin(), end, std::greater());
    double left = wanted - (bin > 0 ? masses[bin - 1] : 0);
    auto last = sorted.begin();
    while ((left -= weight(*last)) > 0 && last + 1 != end) ++last;
    floor_ = *last;
  }

  std::span<const float> logits_;
  Sampling sampling_;
  int64_t likeliest_;
  float floor_ = -FLT_MAX;  ///< The least logit that the filters keep.
};

bool sample(Call& call, const Sample& op) {
  const Tensor sorted = call.scratch({op.logits.rows(), op.vocab});
  if (call.dry()) return true;
  const auto vocab = static_cast<std::size_t>(op.vocab);
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    const int64_t place =
        row * op.draws.cols() + op.positions.as<int32_t>()[row]++ % op.draws.cols();
    const std::span<const float> logits(op.logits.as<float>() + row * op.logits.cols(), vocab);
    const RowSampling own = static_cast<const RowSampling*>(op.settings.data())[row];
    const int32_t token =
        std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })
            ? draw_token(logits, {own.temperature, static_cast<int64_t>(own.top_k), own.top_p},
                         own.min_p, op.draws.as<float>()[place],
                         {sorted.as<float>() + row * op.vocab, vocab})
            : kNotFiniteToken;
    op.history.as<int32_t>()[place] = token;
    op.tokens.as<int32_t>()[row] = std::max(token, 0);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", sample, {"vocab"})});
});

}  // namespace

int32_t draw_token(std::span<const float> logits, const Sampling& sampling, float min_p, float draw,
                   std::span<float> sorted) {
  return static_cast<int32_t>(Distribution(logits, sampling).pick(min_p, draw, sorted));
}

}  // namespace kiln::cpu
