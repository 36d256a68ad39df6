#include "model/presets.h"

#include <fmt/format.h>

namespace kiln {
namespace {

struct Gpt2Size {
  std::string_view name;
  int64_t layers, heads, channels;
};
constexpr std::array<Gpt2Size, 8> kGpt2Sizes{{{"d6", 6, 6, 384},
                                              {"d12", 12, 12, 768},
                                              {"d24", 24, 16, 1024},
                                              {"d36", 36, 20, 1280},
                                              {"d48", 48, 25, 1600},
                                              {"d60", 60, 30, 1920},
                                              {"d72", 72, 30, 2880},
                                              {"d84", 84, 36, 3456}}};

}  // namespace

std::optional<Config> gpt2_preset(std::string_view name) {
  for (const Gpt2Size& size : kGpt2Sizes) {
    if (name == size.name)
      return Config{size.layers, size.heads, size.channels, kPresetContext, kGpt2Vocab};
  }
  return std::nullopt;
}

std::string gpt2_preset_names() {
  std::string names;
  for (const Gpt2Size& size : kGpt2Sizes)
    names += fmt::format("{}{}", names.empty() ? "" : ", ", size.name);
  return names;
}

std::optional<int64_t> k_preset_depth(std::string_view name) {
  for (int64_t depth = kLeastDepth; depth <= kMostDepth; depth += 2) {
    if (name == k_preset_name(depth)) return depth;
  }
  return std::nullopt;
}

std::string k_preset_name(int64_t depth) { return fmt::format("k{}", depth); }

Config k_preset(int64_t depth, int64_t vocab) {
  const int64_t channels = 64 * depth;
  const int64_t heads = channels / (depth >= kLeastGpuDepth ? 128 : 64);
  Config config{.layers = depth,
                .heads = heads,
                .channels = channels,
                .context = kPresetContext,
                .vocab = vocab,
                .family = find_family("qwen3"),
                .kv_heads = heads % 2 == 0 ? heads / 2 : heads,
                .tied = false};
  // Hopper's kernels for SwiGLU work on tiles of 128 hidden channels.
  config.mlp = round_up(config.mlp, 128);
  return config;
}

}  // namespace kiln
