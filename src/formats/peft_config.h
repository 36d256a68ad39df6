#pragma once

#include "model/parameter_table.h"
#include "system/file.h"

namespace kiln {

inline constexpr const char* kAdapterConfigName = "adapter_config.json";

/// PEFT's adapter_config.json.
struct PeftConfig {
  LoraConfig
      lora;  ///< The tensors that are stored say what it adapts, so those members are not set.
  std::string base;  ///< Empty if the file names none.
  /// Empty if `target_modules` is a pattern.
  std::vector<std::string> target_modules;
  /// `trainable_token_indices`, for the embedding and for the head.
  std::vector<int32_t> embedding_tokens{}, head_tokens{};
  bool ensures_tying = false;
  std::vector<std::string> target_parameters{};  ///< The stacks of experts that it adapts.
};

/// An option that asks for more than plain LoRA is refused by name.
[[nodiscard]] PeftConfig read_peft_config(const Path& file);
void write_peft_config(const Config& config, const std::string& base, const Path& file);

/// LoraConfig's `targets` for the matrices that these names stand for. As in PEFT, a name is the
/// end of a module's path, such as "q_proj" or "attn.c_proj". kiln's own names and "all" serve too.
[[nodiscard]] uint32_t lora_targets_named(const std::vector<std::string>& names,
                                          const Config& config, const std::string& source);
/// Whether PEFT takes one of `names` for this parameter's module.
[[nodiscard]] bool is_peft_target(const Parameter& parameter, const Family& family,
                                  const std::vector<std::string>& names);

}  // namespace kiln
