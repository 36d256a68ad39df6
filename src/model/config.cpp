#include "model/config.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/parse.h"

namespace kiln {
namespace {

struct Preset {
  std::string_view name;
  int64_t layers, heads, channels;
};
constexpr std::array<Preset, 8> kPresets{{{"d6", 6, 6, 384},
                                          {"d12", 12, 12, 768},
                                          {"d24", 24, 16, 1024},
                                          {"d36", 36, 20, 1280},
                                          {"d48", 48, 25, 1600},
                                          {"d60", 60, 30, 1920},
                                          {"d72", 72, 30, 2880},
                                          {"d84", 84, 36, 3456}}};
constexpr int64_t kPresetContext = 1024;

struct Field {
  std::string_view name;
  int64_t Config::* member;
  int64_t limit;  ///< Far above any real model, and low enough that no size overflows.
};
constexpr std::array<Field, 5> kFields{{{"layers", &Config::layers, 1024},
                                        {"heads", &Config::heads, 1024},
                                        {"channels", &Config::channels, 65536},
                                        {"context", &Config::context, 1 << 20},
                                        {"vocab", &Config::vocab, 1 << 24}}};

void read_field(std::string_view item, std::string_view spec, Config& config) {
  const std::size_t equals = item.find('=');
  const std::string_view name = item.substr(0, equals);
  const auto* field = std::find_if(kFields.begin(), kFields.end(),
                                   [&](const Field& known) { return known.name == name; });
  if (field == kFields.end() || equals == std::string_view::npos) {
    reject("model '{}': '{}' is not one of layers=, heads=, channels=, context=, vocab=", spec,
           item);
  }
  const std::string_view value = item.substr(equals + 1);
  const std::optional<int64_t> number = parse_exactly<int64_t>(value);
  if (!number) reject("model '{}': {} must be a whole number, not '{}'", spec, name, value);
  config.*field->member = *number;
}

}  // namespace

int64_t Config::parameter_count() const {
  return (vocab + context + 2) * channels + layers * (12 * channels + 13) * channels;
}

double Config::training_flops_per_token(int64_t seq) const {
  return 6 * static_cast<double>(parameter_count() + layers * channels * seq);
}

void Config::validate(std::string_view source) const {
  for (const Field& field : kFields) {
    const int64_t value = this->*field.member;
    if (value < 1 || value > field.limit) {
      reject("{}: {} is {}, expected 1 to {}", source, field.name, value, field.limit);
    }
  }
  if (channels % heads != 0) {
    reject("{}: {} heads do not divide {} channels", source, heads, channels);
  }
}

std::string to_string(const Config& config) {
  std::string text;
  for (const Field& field : kFields) {
    text += fmt::format("{}{}={}", text.empty() ? "" : ",", field.name, config.*field.member);
  }
  return text;
}

std::optional<Config> parse_config(std::string_view spec, int64_t default_vocab) {
  for (const Preset& preset : kPresets) {
    if (spec == preset.name) {
      return Config{preset.layers, preset.heads, preset.channels, kPresetContext, kGpt2Vocab};
    }
  }
  if (spec.find('=') == std::string_view::npos) return std::nullopt;
  Config config{.context = kPresetContext, .vocab = default_vocab};
  for (std::size_t start = 0; start <= spec.size();) {
    const std::size_t end = std::min(spec.find(',', start), spec.size());
    read_field(spec.substr(start, end - start), spec, config);
    start = end + 1;
  }
  config.validate(fmt::format("model '{}'", spec));
  return config;
}

std::string preset_names() {
  std::string names;
  for (const Preset& preset : kPresets) {
    names += fmt::format("{}{}", names.empty() ? "" : ", ", preset.name);
  }
  return names;
}

}  // namespace kiln
