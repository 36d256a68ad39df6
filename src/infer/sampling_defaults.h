#pragma once

#include <optional>

#include "infer/sampler.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// The sampling values that a user or a file gives. Those that are empty are left to the defaults.
struct SamplingChoice {
  std::optional<float> temperature{};
  std::optional<int64_t> top_k{};
  std::optional<float> top_p{}, min_p{}, repetition_penalty{};
};

/// How a model samples where the user does not say.
class SamplingDefaults {
 public:
  /// With this temperature, and no filter or penalty.
  explicit SamplingDefaults(float temperature) : temperature_(temperature) {}
  /// With the values of the generation_config.json that the tokenizer carries for its model.
  /// `temperature` serves if that does not decide it.
  SamplingDefaults(const Tokenizer& tokenizer, float temperature);

  /// Returns `settings` with the chosen values, and with the defaults for those left out.
  [[nodiscard]] SamplerSettings resolve(const SamplingChoice& chosen,
                                        SamplerSettings settings = {}) const;

  /// Whether the model has learned to stop after a plain prompt, as others do only in a chat.
  [[nodiscard]] bool ends_plain_answers() const { return ends_plain_answers_; }

 private:
  float temperature_;
  SamplingChoice model_;
  bool ends_plain_answers_ = false;
  bool is_greedy_ = false;  ///< The file has `do_sample: false`.
};

/// The defaults for a user's answers. Unless the file is to be ignored, this rejects one that asks
/// for a way of decoding that kiln lacks, such as beam search.
[[nodiscard]] SamplingDefaults checked_sampling_defaults(const Tokenizer& tokenizer,
                                                         float temperature,
                                                         bool ignore_generation_config);

}  // namespace kiln
