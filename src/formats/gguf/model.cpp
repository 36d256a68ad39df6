#include "formats/gguf/model.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/host_tensor.h"
#include "system/log.h"

namespace kiln::gguf {
namespace {

constexpr const char* kRopeDivisors = "rope_freqs.weight";

constexpr std::array kLongRopeDivisors{"rope_factors_short.weight", "rope_factors_long.weight"};

std::string tensor_name(const Parameter& parameter, const Family& family) {
  const std::string block =
      parameter.layer == kNoLayer ? "" : fmt::format("blk.{}.", parameter.layer);
  return fmt::format("{}{}.{}", block, family.name_of(parameter.part).gguf, parameter.kind());
}

/// Calls `visit` with the key of each size, after the architecture's name, and with its member.
template <class SomeConfig, class Visit>
void for_each_size(SomeConfig& config, const Visit& visit) {
  visit("block_count", config.layers);
  visit("context_length", config.context);
  visit("embedding_length", config.channels);
  visit("feed_forward_length", config.mlp);
  visit("vocab_size", config.vocab);
  visit("attention.head_count", config.heads);
  visit("attention.head_count_kv", config.kv_heads);
  visit("attention.key_length", config.head_size);
  visit("attention.value_length", config.head_size);
}

std::string key_of(const Config& config, std::string_view name) {
  return fmt::format("{}.{}", config.family->gguf.architecture, name);
}

std::string epsilon_key(const Config& config) {
  return key_of(config, config.family->block.rms_norm ? "attention.layer_norm_rms_epsilon"
                                                      : "attention.layer_norm_epsilon");
}

/// The rest of YaRN, as llama.cpp derives it from the factor.
RopeConfig with_usual_yarn(RopeConfig rope) {
  rope.fast_turns = 32;
  rope.slow_turns = 1;
  rope.truncate = true;
  rope.attention_factor = 1 + 0.1 * std::log(std::max(rope.factor, 1.0));
  return rope;
}

/// For some families llama.cpp rotates neighbouring elements, where kiln pairs i with i + head_size
/// / 2. So each head of Q and K has its row i at 2i, and its row i + head_size / 2 at 2i + 1.
Tensor permuted(Tensor tensor, const Parameter& parameter, const Config& config, bool to_file) {
  if (!config.family->gguf.interleaved_rope || (parameter.part != "q" && parameter.part != "k"))
    return tensor;
  Tensor result = host_tensor(parameter.shape, tensor.dtype());
  const int64_t half = config.head_size / 2;
  for (int64_t row = 0; row < parameter.shape[0]; ++row) {
    const int64_t within = row % config.head_size;
    const int64_t stored = row - within + 2 * (within % half) + within / half;
    convert_on_host(tensor.slice(to_file ? row : stored, 1),
                    result.slice(to_file ? stored : row, 1));
  }
  return result;
}

Dtype dtype_for(const Parameter& parameter, Dtype wanted) {
  if (parameter.shape.rank() == 1 || parameter.part == "wpe") return Dtype::kF32;
  if (wanted != Dtype::kQ8 || parameter.shape[1] % kQ8Block == 0) return wanted;
  notice_once(
      fmt::format("matrices whose rows are no multiple of {} long are stored in f16", kQ8Block));
  return Dtype::kF16;
}

/// By how much llama3's scaling or LongRoPE slows each pair down.
Tensor rope_divisors(const Config& config) {
  const RopeConfig& rope = config.rope;
  const std::vector<float> plain =
      rope_frequencies({.theta = rope.theta, .fraction = rope.fraction}, config.head_size);
  const std::vector<float> scaled = rope_frequencies(rope, config.head_size);
  Tensor divisors = host_tensor({std::ssize(plain)});
  std::ranges::transform(plain, scaled, divisors.as<float>(), std::divides());
  return divisors;
}

/// What the model has that llama.cpp's block for its family lacks, if anything.
std::string_view unsupported_part(const Config& c) {
  const GgufLayout& layout = c.family->gguf;
  if (layout.unsupported != nullptr && !layout.unsupported(c).empty()) return layout.unsupported(c);
  if (c.rope.scaling == RopeScaling::kLlama3 && !layout.has_rope_divisors)
    return "llama3's scaling of RoPE";
  if (c.rope.scaling == RopeScaling::kYarn && c.rope != with_usual_yarn(c.rope))
    return "YaRN with its own beta_fast, beta_slow, truncate or attention_factor";
  return "";
}

RopeConfig stored_rope(const Reader& file, const Config& config) {
  const int64_t turned = file.get<uint32_t>(key_of(config, "rope.dimension_count"));
  // Half an element more keeps the product with the head's size from being rounded down.
  RopeConfig rope{
      .theta = file.get<float>(key_of(config, "rope.freq_base")),
      .fraction = (static_cast<double>(turned) + 0.5) / static_cast<double>(config.head_size)};
  for (const char* name : {kRopeDivisors, kLongRopeDivisors[0]}) {
    if (!file.contains(name)) continue;
    const Tensor divisors = file.read(name, {turned / 2});
    rope.divisors.assign(divisors.as<float>(), divisors.as<float>() + divisors.size());
  }
  if (const auto factor = file.get<float>(key_of(config, "rope.scaling.attn_factor")); factor > 0)
    rope.attention_factor = factor;
  const auto type = file.get<std::string>(key_of(config, "rope.scaling.type"));
  if (type.empty()) return rope;
  rope.factor = file.get<float>(key_of(config, "rope.scaling.factor"));
  rope.original_context =
      file.get<uint32_t>(key_of(config, "rope.scaling.original_context_length"));
  rope.scaling = type == "yarn" ? RopeScaling::kYarn : RopeScaling::kLinear;
  return type == "yarn" ? with_usual_yarn(rope) : rope;
}

}  // namespace

Config exported_config(const Config& config) {
  if (const std::string_view part = unsupported_part(config); !part.empty()) {
    reject("--to gguf: llama.cpp cannot run {} with {}", config.family->name, part);
  }
  Config exported = config;
  if (config.window > 0 && config.window < config.context && !config.family->gguf.has_window) {
    exported.context = config.window;
    notice_once(
        fmt::format("llama.cpp has no sliding window for this family, so the file's context is the "
                    "window's {} tokens",
                    config.window));
  }
  return exported;
}

Metadata metadata_of(const Config& config, Dtype dtype) {
  const GgufLayout& layout = config.family->gguf;
  Metadata metadata{{"general.architecture", std::string(layout.architecture)},
                    {"general.file_type", kFileTypes.at(static_cast<std::size_t>(dtype))},
                    {"general.quantization_version", 2U},
                    {epsilon_key(config), static_cast<float>(config.norm_epsilon)}};
  const auto set_size = [&](std::string_view name, int64_t size) {
    metadata[key_of(config, name)] = static_cast<uint32_t>(size);
  };
  for_each_size(config, set_size);
  for (const auto& [key, member] : layout.numbers)
    metadata[key_of(config, key)] = static_cast<float>(config.*member);
  if (layout.has_window && config.window > 0) set_size("attention.sliding_window", config.window);
  if (config.learned_positions()) return metadata;
  const RopeConfig& rope = config.rope;
  set_size("rope.dimension_count", rope.turned(config.head_size));
  metadata[key_of(config, "rope.freq_base")] = static_cast<float>(rope.theta);
  if (rope.scaling == RopeScaling::kLinear || rope.scaling == RopeScaling::kYarn) {
    metadata[key_of(config, "rope.scaling.type")] =
        std::string(kRopeScalingNames.at(static_cast<std::size_t>(rope.scaling)));
    metadata[key_of(config, "rope.scaling.factor")] = static_cast<float>(rope.factor);
  }
  if (rope.scaling == RopeScaling::kLongRope)
    metadata[key_of(config, "rope.scaling.attn_factor")] =
        static_cast<float>(rope.attention_factor);
  if (rope.scaling == RopeScaling::kYarn || rope.scaling == RopeScaling::kLongRope)
    set_size("rope.scaling.original_context_length", rope.original_context);
  return metadata;
}

std::vector<TensorToWrite> tensors_of(const WeightSource& weights, Dtype dtype) {
  const Config& config = weights.config;
  std::vector<TensorToWrite> tensors;
  const auto add_divisors = [&](const char* name) {
    const Tensor divisors = rope_divisors(config);
    tensors.push_back(
        {name, divisors.shape(), Dtype::kF32, [divisors] { return Tensor(divisors); }});
  };
  if (config.rope.scaling == RopeScaling::kLlama3) add_divisors(kRopeDivisors);
  // The file's context is the original one, so the divisors for a longer one are never used.
  if (config.rope.scaling == RopeScaling::kLongRope)
    std::ranges::for_each(kLongRopeDivisors, add_divisors);
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    tensors.push_back({tensor_name(parameter, *config.family), parameter.shape,
                       dtype_for(parameter, dtype), [&weights, parameter] {
                         return permuted(weights.read(parameter), parameter, weights.config, true);
                       }});
  }
  return tensors;
}

WeightSource open_model(const Reader& file) {
  const auto architecture = file.get<std::string>("general.architecture");
  const auto family = std::ranges::find(all_families(), architecture,
                                        [](const Family* each) { return each->gguf.architecture; });
  if (family == all_families().end()) fail("the file has the architecture {}", architecture);
  Config config{.family = *family};
  for_each_size(config, [&](std::string_view key, int64_t& size) {
    size = file.get<uint32_t>(key_of(config, key));
  });
  config.norm_epsilon = file.get<float>(epsilon_key(config));
  config.tied = !file.contains("output.weight");
  config.qkv_bias = file.contains("blk.0.attn_qkv.bias") || file.contains("blk.0.attn_q.bias");
  config.proj_bias = file.contains("blk.0.attn_output.bias");
  config.mlp_bias = file.contains("blk.0.ffn_up.bias");
  for (const auto& [key, member] : config.family->gguf.numbers)
    config.*member = file.get<float>(key_of(config, key));
  if (!config.learned_positions()) config.rope = stored_rope(file, config);
  // llama.cpp does not scale RoPE in the layers that have a window.
  config.window = file.get<uint32_t>(key_of(config, "attention.sliding_window"));
  config.window_rope_theta = config.rope.theta;
  return {config, [&file, config](const Parameter& parameter) {
            const Tensor stored =
                file.read(tensor_name(parameter, *config.family), parameter.shape);
            return permuted(stored, parameter, config, false);
          }};
}

}  // namespace kiln::gguf
