// llm.c's debug state: a header, inputs, targets, logits, the mean loss and all gradients.

#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/hf_names.h"
#include "formats/llmc_model.h"
#include "lab/verify.h"
#include "lab/whole_pass.h"

namespace kiln::lab {
namespace {

constexpr int32_t kMagic = 20240327;

/// The absolute errors that llm.c's GPU test allows. A gradient may also be off by a share of
/// itself.
struct Limits {
  double logits, loss;
  double rms_multiple;  ///< The most that a gradient's limit may be, in RMS of its tensor.
  std::array<double, 16> gradients;  ///< In llm.c's order of tensors.
};
constexpr double kGradientShare = 0.079;

Limits limits_for(DType dtype) {
  if (dtype == DType::kBF16) {
    return {25,
            0.05,
            INFINITY,
            {0.5, 0.004, 0.1, 0.04, 0.05, 0.035, 0.02, 0.03, 0.05, 0.03, 0.03, 0.03, 0.02, 0.01,
             0.1, 0.02}};
  }
  Limits limits{1e-3, 1e-5, kGradientShare, {}};
  limits.gradients.fill(1e-6);
  return limits;
}

Tensor mean_of(const Tensor& values) {
  const std::span<float> all = elements<float>(values);
  Tensor mean = host_tensor({1});
  *mean.as<float>() = static_cast<float>(std::accumulate(all.begin(), all.end(), 0.0) /
                                         static_cast<double>(all.size()));
  return mean;
}

void compare_gradients(const HostWeights& actual, const WeightSource& expected,
                       const Limits& limits, Findings& findings) {
  std::size_t kind = 0;
  for (const auto& [parameter, span] : llmc_layout(expected.config, expected.config.vocab)) {
    if (span.first > 0 && parameter.layer <= 0) ++kind;
    const Tensor wanted = expected.read(parameter);
    // A fixed limit alone would pass anything for a tensor whose gradients are all small.
    const double absolute =
        std::min(limits.gradients.at(kind), limits.rms_multiple * rms_of(wanted));
    Parameter in_any_layer = parameter;
    in_any_layer.layer = kNoLayer;
    findings.push_back({parameter.layer, "gradient of " + hf_name(in_any_layer, kGpt2Family).name,
                        "", compare_within(actual[parameter], wanted, absolute, kGradientShare)});
  }
}

}  // namespace

Findings verify_debug_state(const Compute& compute, const WeightSource& host, const Path& path) {
  const Config& config = host.config;
  if (!config.is_plain_gpt2())
    reject("llm.c's debug state is for plain GPT-2, and not {}", to_string(config));
  const MappedFile file(path);
  const LlmcHeader header = LlmcHeader::read(file, kMagic, "an llm.c debug state");
  if (header.version() != 1 && header.version() != 2) {
    reject("{} has version {}; expected 1 or 2", file.name(), header.version());
  }
  const Shape shape = batch_shape_in(file, header, config);
  const int64_t stored_vocab = header.version() == 1 ? config.vocab : config.padded_vocab();
  const int64_t gradient_count = llmc_element_count(config, stored_vocab);
  const int64_t targets_at = LlmcHeader::kBytes + 4 * shape.size();
  const int64_t logits_at = targets_at + 4 * shape.size();
  const int64_t loss_at = logits_at + 4 * shape.size() * config.vocab;
  if (const int64_t expected = loss_at + 4 + 4 * gradient_count; file.size() != expected) {
    reject(
        "{} is cut short or belongs to another model: for B={}, T={} and {}, expected {} bytes, "
        "found {}",
        file.name(), shape[0], shape[1], to_string(config), expected, file.size());
  }

  const WholePass pass = run_whole_pass(compute, host,
                                        {tokens_in(file, LlmcHeader::kBytes, shape, config),
                                         tokens_in(file, targets_at, shape, config)});
  const Tensor logits = file.view(logits_at, pass.logits.shape(), DType::kF32);
  const Limits limits = limits_for(compute.dtype);
  Findings findings{
      {-1, "logits", "", compare_within(pass.logits, logits, limits.logits, 0)},
      {-1, "loss", "",
       compare_within(mean_of(pass.losses), file.view(loss_at, {1}, DType::kF32), limits.loss, 0)}};
  const Tensor gradients = file.view(loss_at + 4, {gradient_count}, DType::kF32);
  compare_gradients(pass.grads, weights_from_llmc_layout(gradients, config, stored_vocab), limits,
                    findings);
  return findings;
}

}  // namespace kiln::lab
