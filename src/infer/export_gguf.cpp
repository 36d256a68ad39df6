#include "infer/export_gguf.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/gguf/model.h"
#include "formats/gguf/vocabulary.h"
#include "infer/streamed_logits.h"

namespace kiln {
namespace {

constexpr std::string_view kSampleText =
    "The kiln was fired at dawn, and by noon it had reached 1,200 degrees. Nobody opened the door "
    "until the next day.\n\nQ: Why must clay cool slowly?\nA: Because it cracks if one side "
    "shrinks "
    "before the other.";

/// An exact file rounds only RoPE's constants. For any other, a tenth of a nat is about what
/// separates a model from one of half its size. Four bits can cost a small model that much, so
/// their limit only catches a model that they ruin.
double divergence_limit(gguf::Dtype dtype, bool keeps_rope) {
  if (dtype == gguf::Dtype::kQ4K) return 1;
  return dtype == gguf::Dtype::kF32 && keeps_rope ? 1e-6 : 0.1;
}

std::vector<double> log_softmax(std::span<const float> logits) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  const double shift = largest + std::log(sum);
  std::vector<double> result(logits.begin(), logits.end());
  for (double& value : result) value -= shift;
  return result;
}

ExportCheck compare_logits(const Tensor& expected, const Tensor& found) {
  ExportCheck check{expected.rows()};
  for (int64_t t = 0; t < check.tokens; ++t) {
    const std::span<const float> source = elements<float>(expected.slice(t, 1));
    const std::span<const float> file = elements<float>(found.slice(t, 1));
    const std::vector<double> p = log_softmax(source);
    const std::vector<double> q = log_softmax(file);
    for (std::size_t id = 0; id < p.size(); ++id) {
      check.largest_difference =
          std::max<double>(check.largest_difference, std::abs(source[id] - file[id]));
      check.divergence += std::exp(p[id]) * (p[id] - q[id]) / static_cast<double>(check.tokens);
    }
    const bool agree =
        std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin();
    check.same_choices += agree ? 1 : 0;
  }
  return check;
}

}  // namespace

ExportCheck export_gguf(const WeightSource& weights, const Tokenizer& tokenizer, gguf::Dtype dtype,
                        const Path& path) {
  constexpr int64_t kMostTokens = 64;
  const Config config = gguf::exported_config(weights.config);
  gguf::Metadata metadata = gguf::metadata_of(tokenizer, config);
  metadata.merge(gguf::metadata_of(config, dtype));
  metadata["general.name"] = repaired_utf8(path.stem().string());
  FileWriter writer(path);
  gguf::write_file(metadata, gguf::tensors_of(weights, dtype), writer);
  writer.close();

  const gguf::Reader file(writer.partial_path());
  if (file.metadata() != metadata) fail("{} does not read back as it was written", path.string());
  std::vector<int32_t> tokens = tokenizer.encode_prompt(kSampleText, false);
  tokens.resize(std::min({std::ssize(tokens), kMostTokens, config.context}));

  const ExportCheck check = compare_logits(streamed_logits(weights, tokens),
                                           streamed_logits(gguf::open_model(file), tokens));
  const bool keeps_rope = config.rope == weights.config.rope;
  if (!std::isfinite(check.divergence) || check.divergence > divergence_limit(dtype, keeps_rope)) {
    fail(
        "{} was not kept: in {}{}, its predictions differ from the source's by a KL divergence of "
        "{:.3g}{}",
        path.string(), gguf::kDtypeNames.at(static_cast<std::size_t>(dtype)),
        keeps_rope ? "" : " and with llama.cpp's YaRN", check.divergence,
        dtype == gguf::Dtype::kF32 ? "" : "; try a wider --dtype");
  }
  writer.commit();
  return check;
}

void export_gguf_adapter(const WeightSource& weights, gguf::Dtype dtype, const Path& path) {
  const Config config = gguf::exported_config(weights.config);
  // llama.cpp divides alpha by the rank, also for rsLoRA.
  const auto alpha =
      static_cast<float>(config.lora.scale() * static_cast<double>(config.lora.rank));
  FileWriter writer(path);
  gguf::write_file({{"general.architecture", std::string(config.family->gguf.architecture)},
                    {"general.type", std::string("adapter")},
                    {"general.name", repaired_utf8(path.stem().string())},
                    {"adapter.type", std::string("lora")},
                    {"adapter.lora.alpha", alpha}},
                   gguf::adapter_tensors_of(weights, dtype), writer);
  writer.commit();
}

}  // namespace kiln
