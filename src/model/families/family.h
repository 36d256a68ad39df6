#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string_view>
#include <vector>

#include "model/layer_spec.h"

namespace kiln {

struct Config;
class ConfigFields;

/// What all models of a family have in common. The defaults are Llama's.
struct BlockStyle {
  bool rms_norm = true;
  bool learned_positions = false;  ///< A table of positions takes the place of RoPE.
  Activation activation = Activation::kSwiglu;
  NormPlace norm_place = NormPlace::kBefore;
  QkNormKind qk_norm = QkNormKind::kNone;
  bool fused_qkv = false;
  bool fused_gate_up = false;
  bool offset_norms = false;  ///< All norms but DeltaNet's multiply by 1 + weight.
  // The next two are as in QkvLayout.
  bool gated_attention = false;
  bool normed_values = false;
  bool last_layer_global = false;  ///< The last layer has no window, whatever the interval.
  bool layer_scalar = false;       ///< As LayerSpec's `has_scalar`.
  bool attention_sinks = false;
  SharedMlp shared_mlp = SharedMlp::kNone;  ///< In the layers that have experts.
  // The members below are the defaults of Config's members of the same names.
  bool qkv_bias = false;
  bool proj_bias = false;
  bool mlp_bias = false;
  int64_t window_interval = 0;
  int64_t no_rope_interval = 0;
};

/// The module that holds one of kiln's parts, in Hugging Face's files and in GGUF.
struct TensorName {
  std::string_view part, hf, gguf;
};

/// A tensor that the published files call otherwise than Transformers' own modules do.
struct Renaming {
  std::string_view module, published;
};

/// How Hugging Face's files hold a layer's experts. Stacks are read for all families.
enum class ExpertStorage : uint8_t {
  kStacked,     ///< (E, outputs, inputs), with the gates' rows before the values'.
  kSeparate,    ///< Each expert has three tensors, as an MLP does.
  kTransposed,  ///< (E, inputs, outputs), with each gate beside its value.
};

/// The path of the text model's modules in a multimodal model, which PEFT's names follow.
inline constexpr std::string_view kMultimodalBody = "model.language_model.";

struct HfLayout {
  std::string_view model_class;
  std::string_view body = "model.";     ///< What all names but the head's start with.
  std::string_view blocks = "layers.";  ///< What comes before a block's number.
  std::string_view layers_field = "num_hidden_layers";
  bool transposed = false;  ///< The blocks' matrices are stored as (inputs, outputs).
  /// Set if the model may be the text model of one with other towers. The family's name is then
  /// that one's `model_type`, and the text model's ends in _text.
  std::string_view multimodal_class{};
  /// Takes the place of `body` in such a model's files.
  std::string_view multimodal_body = kMultimodalBody;
  ExpertStorage experts = ExpertStorage::kStacked;
  std::span<const Renaming> renamings{};
};

/// A GGUF key, without the architecture's name, that holds a member of Config as a float.
struct GgufNumber {
  std::string_view key;
  double Config::* member;
};

/// How llama.cpp stores and computes the family.
struct GgufLayout {
  std::string_view architecture;
  bool interleaved_rope = false;  ///< It pairs neighbours in a head, and not its two halves.
  bool has_window = false;
  bool has_rope_divisors = false;  ///< It reads a divisor for each frequency, as a tensor.
                                   /// It reads which layers have the window, and their RoPE's base.
  bool has_window_pattern = false;
  /// Its readers expect SentencePiece's merges, and not scores.
  bool has_gemma4_tokenizer = false;
  bool rounds_yarn = false;    ///< The published models do not round YaRN's ramp, and it does.
  bool fuses_experts = false;  ///< The experts' gates and values are one tensor.

  std::span<const GgufNumber> numbers{};
  /// Sets the members that llama.cpp does not read, but derives from the sizes.
  void (*built_in)(Config&) = nullptr;
  /// Names what a model has that llama.cpp would compute otherwise, or returns "".
  std::string_view (*unsupported)(const Config&) = nullptr;
};

/// A kind of model, as data. Each is one file in this folder, which registers it; see
/// docs/adding-a-family.md. Nothing else asks which family a model is.
struct Family {
  std::string_view name;  ///< As config.json's `model_type` and a shape's `arch` spell it.
  BlockStyle block{};
  /// Reads config.json with Transformers' defaults, and refuses arithmetic that kiln lacks.
  Config (*read)(const ConfigFields& fields, const Family& family);
  /// Sets the fields that `read` takes. A model that does not survive the two is not of the family.
  void (*write)(const Config& config, nlohmann::ordered_json& json);
  /// Gives a shape the family's usual features. Only the first five sizes are known by then.
  void (*set_defaults)(Config& config) = nullptr;
  HfLayout hf;
  GgufLayout gguf;
  std::span<const TensorName> names{};  ///< The names that differ from the usual ones.

  [[nodiscard]] TensorName name_of(std::string_view part) const;
};

/// The family of a model that names none.
extern const Family kGpt2Family;

/// In the order of their names.
[[nodiscard]] const std::vector<const Family*>& all_families();
[[nodiscard]] std::vector<std::string_view> family_names();
/// Returns null if no family has this name.
[[nodiscard]] const Family* find_family(std::string_view name);

}  // namespace kiln
