#include "infer/sampling_defaults.h"

#include "formats/text_files.h"
#include "infer/request_json.h"
#include "tokenizer/hf_folder.h"

namespace kiln {
namespace {

/// These are Transformers'. Each has the values that ask for nothing.
void reject_unsupported_decoding(const ParsedJson& config) {
  static const ParsedJson neutral = ParsedJson::parse(R"({
    "num_beams": [1], "penalty_alpha": [0], "guidance_scale": [1], "typical_p": [1], "top_h": [],
    "epsilon_cutoff": [0], "eta_cutoff": [0], "no_repeat_ngram_size": [0], "min_length": [0],
    "min_new_tokens": [0], "bad_words_ids": [[]], "suppress_tokens": [[]], "sequence_bias": [[], {}],
    "begin_suppress_tokens": [[]], "stop_strings": [[]], "exponential_decay_length_penalty": []})");
  reject_unless_neutral(config, neutral);
}

}  // namespace

SamplingDefaults::SamplingDefaults(const Tokenizer& tokenizer, float temperature)
    : temperature_(temperature) {
  const ParsedJson config = generation_config_of(tokenizer);
  try {
    model_ = read_sampling(config);
    const bool samples = flag_field(config, "do_sample");
    is_greedy_ = !samples && given_field(config, "do_sample") != nullptr;
    ends_plain_answers_ = flag_field(config, kTunedOnPairsKey);
    // Transformers leaves a value out of the file if it is the default, which here is 1.
    if (samples) temperature_ = 1;
  } catch (const InputError& error) {
    reject("the model's {}: {}", kGenerationConfigName, error.what());
  }
}

SamplerSettings SamplingDefaults::resolve(const SamplingChoice& chosen,
                                          SamplerSettings settings) const {
  // A filter that the user chose would do nothing in greedy decoding, so it asks for sampling.
  const bool stays_greedy = is_greedy_ && chosen.top_k.value_or(0) == 0 &&
                            chosen.top_p.value_or(1) == 1 && chosen.min_p.value_or(0) == 0;
  settings.sampling = {.temperature = chosen.temperature.value_or(
                           stays_greedy ? 0 : model_.temperature.value_or(temperature_)),
                       .top_k = chosen.top_k.value_or(model_.top_k.value_or(0)),
                       .top_p = chosen.top_p.value_or(model_.top_p.value_or(1))};
  settings.min_p = chosen.min_p.value_or(model_.min_p.value_or(0));
  settings.repetition_penalty =
      chosen.repetition_penalty.value_or(model_.repetition_penalty.value_or(1));
  return settings;
}

SamplingDefaults checked_sampling_defaults(const Tokenizer& tokenizer, float temperature,
                                           bool ignore_generation_config) {
  if (ignore_generation_config) return SamplingDefaults(temperature);
  constexpr std::string_view kAdvice =
      "give --ignore-generation-config to sample without that file";
  try {
    reject_unsupported_decoding(generation_config_of(tokenizer));
  } catch (const InputError& error) {
    reject("the model's {}: {}; {}", kGenerationConfigName, error.what(), kAdvice);
  }
  try {
    return {tokenizer, temperature};
  } catch (const InputError& error) {
    reject("{}; {}", error.what(), kAdvice);
  }
}

}  // namespace kiln
