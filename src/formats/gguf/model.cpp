#include "formats/gguf/model.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/host_tensor.h"
#include "system/log.h"

namespace kiln::gguf {
namespace {

constexpr const char* kRopeDivisors = "rope_freqs.weight";

/// llama.cpp takes Mistral for a Llama.
Architecture stored_architecture(Architecture arch) {
  return arch == Architecture::kMistral ? Architecture::kLlama : arch;
}

std::string tensor_name(const Parameter& parameter) {
  static const std::map<std::string, std::string> names{
      {"wte", "token_embd"},   {"wpe", "position_embd"},  {"norm1", "attn_norm"},
      {"qkv", "attn_qkv"},     {"q", "attn_q"},           {"k", "attn_k"},
      {"v", "attn_v"},         {"q_norm", "attn_q_norm"}, {"k_norm", "attn_k_norm"},
      {"proj", "attn_output"}, {"norm2", "ffn_norm"},     {"gate", "ffn_gate"},
      {"up", "ffn_up"},        {"down", "ffn_down"},      {"final_norm", "output_norm"},
      {"head", "output"}};
  const std::string block =
      parameter.layer == kNoLayer ? "" : fmt::format("blk.{}.", parameter.layer);
  return fmt::format("{}{}.{}", block, names.at(parameter.part), parameter.kind());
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
  return fmt::format(
      "{}.{}", kArchitectureNames.at(static_cast<std::size_t>(stored_architecture(config.arch))),
      name);
}

std::string epsilon_key(const Config& config) {
  return key_of(config, config.rms_norm() ? "attention.layer_norm_rms_epsilon"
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

/// For Llama, llama.cpp rotates neighbouring elements, where kiln pairs i with i + head_size / 2.
/// So each head of Q and K has its row i at 2i, and its row i + head_size / 2 at 2i + 1.
Tensor permuted(Tensor tensor, const Parameter& parameter, const Config& config, bool to_file) {
  if (stored_architecture(config.arch) != Architecture::kLlama ||
      (parameter.part != "q" && parameter.part != "k"))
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

/// By how much llama3's scaling slows each pair down.
Tensor rope_divisors(const Config& config) {
  const std::vector<float> plain = rope_frequencies({config.rope.theta}, config.head_size);
  const std::vector<float> scaled = rope_frequencies(config.rope, config.head_size);
  Tensor divisors = host_tensor({config.head_size / 2});
  std::ranges::transform(plain, scaled, divisors.as<float>(), std::divides());
  return divisors;
}

/// What the model has that llama.cpp's block for its family lacks, if anything.
std::string_view unsupported_part(const Config& c) {
  const bool fills_width = c.heads * c.head_size == c.channels;
  if (c.arch == Architecture::kQwen2 && !fills_width) return "a head size of its own";
  if (c.arch == Architecture::kQwen3 && (c.qkv_bias || c.proj_bias)) return "biases";
  if (c.rope.scaling == RopeScaling::kLlama3 && stored_architecture(c.arch) != Architecture::kLlama)
    return "llama3's scaling of RoPE";
  if (c.rope.scaling == RopeScaling::kYarn && c.rope != with_usual_yarn(c.rope))
    return "YaRN with its own beta_fast, beta_slow, truncate or attention_factor";
  return "";
}

RopeConfig stored_rope(const Reader& file, const Config& config) {
  RopeConfig rope{file.get<float>(key_of(config, "rope.freq_base"))};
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
    reject("--to gguf: llama.cpp cannot run {} with {}",
           kArchitectureNames.at(static_cast<std::size_t>(config.arch)), part);
  }
  Config exported = config;
  if (config.window > 0 && config.window < config.context &&
      config.first_window_layer < config.layers) {
    exported.context = config.window;
    notice_once(
        fmt::format("llama.cpp has no sliding window for this family, so the file's context is the "
                    "window's {} tokens",
                    config.window));
  }
  return exported;
}

Metadata metadata_of(const Config& config, Dtype dtype) {
  std::string architecture = key_of(config, "");
  architecture.pop_back();
  Metadata metadata{{"general.architecture", architecture},
                    {"general.file_type", kFileTypes.at(static_cast<std::size_t>(dtype))},
                    {"general.quantization_version", 2U},
                    {epsilon_key(config), static_cast<float>(config.norm_epsilon)}};
  const auto set_size = [&](std::string_view name, int64_t size) {
    metadata[key_of(config, name)] = static_cast<uint32_t>(size);
  };
  for_each_size(config, set_size);
  if (!config.rotary()) return metadata;
  const RopeConfig& rope = config.rope;
  set_size("rope.dimension_count", config.head_size);
  metadata[key_of(config, "rope.freq_base")] = static_cast<float>(rope.theta);
  if (rope.scaling == RopeScaling::kLinear || rope.scaling == RopeScaling::kYarn) {
    metadata[key_of(config, "rope.scaling.type")] =
        std::string(kRopeScalingNames.at(static_cast<std::size_t>(rope.scaling)));
    metadata[key_of(config, "rope.scaling.factor")] = static_cast<float>(rope.factor);
  }
  if (rope.scaling == RopeScaling::kYarn)
    set_size("rope.scaling.original_context_length", rope.original_context);
  return metadata;
}

std::vector<TensorToWrite> tensors_of(const WeightSource& weights, Dtype dtype) {
  const Config& config = weights.config;
  std::vector<TensorToWrite> tensors;
  if (config.rope.scaling == RopeScaling::kLlama3)
    tensors.push_back({kRopeDivisors, {config.head_size / 2}, Dtype::kF32, [config] {
                         return rope_divisors(config);
                       }});
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    tensors.push_back({tensor_name(parameter), parameter.shape, dtype_for(parameter, dtype),
                       [&weights, parameter] {
                         return permuted(weights.read(parameter), parameter, weights.config, true);
                       }});
  }
  return tensors;
}

StoredModel open_model(const Reader& file) {
  Config config;
  const auto* name =
      std::ranges::find(kArchitectureNames, file.get<std::string>("general.architecture"));
  config.arch = static_cast<Architecture>(name - kArchitectureNames.begin());
  for_each_size(config, [&](std::string_view key, int64_t& size) {
    size = file.get<uint32_t>(key_of(config, key));
  });
  config.norm_epsilon = file.get<float>(epsilon_key(config));
  config.tied = !file.contains("output.weight");
  config.qkv_bias = file.contains("blk.0.attn_qkv.bias") || file.contains("blk.0.attn_q.bias");
  config.proj_bias = file.contains("blk.0.attn_output.bias");
  config.mlp_bias = file.contains("blk.0.ffn_up.bias");
  std::vector<float> frequencies;
  if (config.rotary()) {
    config.rope = stored_rope(file, config);
    frequencies = rope_frequencies(config.rope, config.head_size);
  }
  if (file.contains(kRopeDivisors)) {
    const Tensor divisors = file.read(kRopeDivisors, {config.head_size / 2});
    std::ranges::transform(frequencies, elements<float>(divisors), frequencies.begin(),
                           std::divides());
  }
  const auto read = [&file, config](const Parameter& parameter) {
    return permuted(file.read(tensor_name(parameter), parameter.shape), parameter, config, false);
  };
  return {{config, read}, frequencies};
}

}  // namespace kiln::gguf
