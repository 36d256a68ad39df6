#include "llmc/descriptor.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "llmc/random.h"
#include "model/presets.h"

namespace kiln::llmc {
namespace {

constexpr int64_t kGpt3Context = 2048;
/// Layers, heads and channels.
constexpr std::array<std::array<int64_t, 3>, 8> kGpt3{{{6, 6, 384},
                                                       {12, 12, 768},
                                                       {24, 16, 1024},
                                                       {24, 16, 1536},
                                                       {24, 16, 2048},
                                                       {32, 32, 2560},
                                                       {32, 32, 4096},
                                                       {96, 96, 12288}}};

}  // namespace

Config config_of(const std::string& descriptor) {
  std::string sizes;
  for (const auto& [layers, heads, channels] : kGpt3) {
    if (descriptor == fmt::format("gpt3:c{}", channels))
      return {layers, heads, channels, kGpt3Context, kGpt2Vocab};
    sizes += fmt::format(", gpt3:c{}", channels);
  }
  const std::string preset =
      descriptor.starts_with("gpt2:") ? descriptor.substr(descriptor.find(':') + 1) : descriptor;
  if (const std::optional<Config> config = gpt2_preset(preset)) return *config;
  reject("-e {}: expected a .bin file, or one of {}{}", descriptor, gpt2_preset_names(), sizes);
}

WeightSource initial_weights(const Config& config) {
  struct Progress {
    Twister twister;
    int64_t next = 0;
  };
  return {config, [config, progress = std::make_shared<Progress>()](const Parameter& parameter) {
            if (parameter.index != progress->next++)
              fail("llm.c's {} was drawn out of turn", parameter.name());
            Tensor values = constant_start(parameter);
            if (const float deviation = initial_deviation(parameter.role, config); deviation > 0)
              progress->twister.fill_normal(elements<float>(values), deviation);
            return values;
          }};
}

}  // namespace kiln::llmc
