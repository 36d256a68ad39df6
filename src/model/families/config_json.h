// Between Config and config.json: what is the same for all families, or for several.
#pragma once

#include "core/registry.h"
#include "model/config.h"
#include "model/families/config_fields.h"

namespace kiln {

/// The field in which a multimodal model has its text model's config.
inline constexpr const char* kTextConfig = "text_config";

inline constexpr const char* kQuantization = "quantization_config";

/// Reads the config.json of any family. It does not check the sizes; `Config::validate` does.
[[nodiscard]] Config config_from_json(const ConfigFields& fields);
/// Sets all fields of a config.json that describe the model's arithmetic.
void write_config_json(const Config& config, Json& json);

// The functions below are for the families' own files.

/// The values that Transformers takes for absent fields.
struct UsualSizes {
  int64_t layers = 32;
  int64_t heads = 32;
  int64_t channels = 4096;
  int64_t context = 2048;
  int64_t vocab = 32000;
  int64_t kv_heads = 0;   ///< 0 means one for each head.
  int64_t head_size = 0;  ///< 0 means channels / heads.
  int64_t mlp = 11008;
  double norm_epsilon = 1e-6;
  bool tied = false;
  /// The class that `auto_map` may name, since it is a copy of Transformers' own.
  std::string_view known_code{};
};

/// Reads the fields that Llama has, other than its biases and RoPE.
[[nodiscard]] Config read_sizes(const ConfigFields& f, const Family& family,
                                const UsualSizes& usual);
void write_sizes(const Config& c, Json& json);
/// Transformers asks this of some families, whatever their head size.
void require_heads_divide_channels(const ConfigFields& f, const Config& c);

/// Refuses a `layer_types` that differs from the config's layers.
void require_layer_types(const ConfigFields& f, const Config& c);
[[nodiscard]] Json layer_types(const Config& c);
/// Returns n if the n-th element of a list is the first that equals `value`. If none does, or the
/// list is absent, it returns the `usual` interval as far as the list allows that, and otherwise 0.
[[nodiscard]] int64_t interval_in(const ConfigFields& f, const char* list, const ParsedJson& value,
                                  int64_t usual);

/// Qwen's window applies to the layers from `max_window_layers` on, if `use_sliding_window` is set.
void read_qwen_window(const ConfigFields& f, Config& c);
void write_qwen_window(const Config& c, Json& json);

}  // namespace kiln
