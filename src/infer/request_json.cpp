#include "infer/request_json.h"

#include <cmath>

#include "core/parse.h"

namespace kiln {
namespace {

constexpr std::array kLengthFields{"max_new_tokens", "max_tokens", "max_completion_tokens"};

/// `Real` is a float, or an optional one.
template <class Real>
void read_real(const ParsedJson& object, const char* name, double low, double high, Real& value) {
  const ParsedJson* field = given_field(object, name);
  if (field == nullptr) return;
  if (!field->is_number() || field->get<double>() < low || field->get<double>() > high)
    reject("{} is {}, expected a number from {} to {}", name, excerpt(*field), low, high);
  value = field->get<float>();
}

std::vector<std::pair<int32_t, float>> read_biases(const ParsedJson& object) {
  constexpr std::size_t kMostBiases = 1024;
  constexpr double kLargest = 100;
  if (!object.is_object())
    reject("logit_bias is {}, expected an object with ids as its keys", excerpt(object));
  if (object.size() > kMostBiases)
    reject("logit_bias has {} ids, and the limit is {}", object.size(), kMostBiases);
  std::vector<std::pair<int32_t, float>> biases;
  for (const auto& [key, bias] : object.items()) {
    const int32_t id = parse_exactly<int32_t>(key).value_or(-1);
    if (id < 0 || std::to_string(id) != key)
      reject("logit_bias has the key {}, expected a token's id", excerpt(ParsedJson(key)));
    if (!bias.is_number() || std::abs(bias.get<double>()) > kLargest)
      reject("logit_bias has {} for the id {}, expected a number from -{} to {}", excerpt(bias), id,
             kLargest, kLargest);
    biases.emplace_back(id, bias.get<float>());
  }
  return biases;
}

/// These are OpenAI's, vLLM's and llama.cpp's. Each has the values that ask for nothing.
const ParsedJson& unsupported_settings() {
  static const ParsedJson neutral = ParsedJson::parse(R"({
    "tool_choice": ["none", "auto"], "functions": [[]], "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}], "suffix": [""], "best_of": [1],
    "modalities": [["text"]], "audio": [], "prediction": [], "reasoning_effort": [], "verbosity": [],
    "web_search_options": [], "json_schema": [], "grammar": [""], "structured_outputs": [],
    "guided_json": [], "guided_regex": [], "guided_choice": [], "guided_grammar": [],
    "chat_template": [], "documents": [[]], "add_generation_prompt": [true],
    "continue_final_message": [false], "min_tokens": [0], "ignore_eos": [false], "stop_token_ids": [[]],
    "bad_words": [[]], "allowed_token_ids": [], "use_beam_search": [false], "prompt_logprobs": [],
    "truncate_prompt_tokens": [], "typical_p": [1], "mirostat": [0], "repeat_penalty": [1],
    "n_predict": [], "include_stop_str_in_output": [false]})");
  return neutral;
}

}  // namespace

const ParsedJson* given_field(const ParsedJson& object, const char* name) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

std::optional<int64_t> whole_field(const ParsedJson& object, const char* name, int64_t low,
                                   int64_t high) {
  const ParsedJson* field = given_field(object, name);
  return field == nullptr ? std::nullopt
                          : std::optional(whole_number(*field, low, high, "the request", name));
}

bool flag_field(const ParsedJson& object, const char* name) {
  const ParsedJson* field = given_field(object, name);
  if (field != nullptr && !field->is_boolean())
    reject("{} is {}, expected true or false", name, excerpt(*field));
  return field != nullptr && field->get<bool>();
}

void reject_unless_neutral(const ParsedJson& object, const ParsedJson& neutral) {
  for (const auto& [name, harmless] : neutral.items()) {
    const ParsedJson* field = given_field(object, name.c_str());
    if (field != nullptr && std::find(harmless.begin(), harmless.end(), *field) == harmless.end())
      reject("{} would change the answer, and kiln does not support it", name);
  }
}

SamplingChoice read_sampling(const ParsedJson& object, SamplingChoice choice) {
  read_real(object, "temperature", 0, 1e6, choice.temperature);
  // vLLM's clients send −1 for no limit.
  if (const std::optional<int64_t> top_k = whole_field(object, "top_k", -1, INT32_MAX))
    choice.top_k = std::max<int64_t>(*top_k, 0);
  read_real(object, "top_p", 0, 1, choice.top_p);
  read_real(object, "min_p", 0, 1, choice.min_p);
  read_real(object, "repetition_penalty", 0.01, 100, choice.repetition_penalty);
  return choice;
}

std::vector<std::string> request_setting_names() {
  std::vector<std::string> names{
      "temperature",       "top_k", "top_p", "min_p",     "repetition_penalty", "presence_penalty",
      "frequency_penalty", "seed",  "stop",  "logit_bias"};
  names.insert(names.end(), kLengthFields.begin(), kLengthFields.end());
  for (const auto& field : unsupported_settings().items()) names.push_back(field.key());
  return names;
}

void read_request_settings(const ParsedJson& object, const SamplingDefaults& defaults,
                           const SamplingChoice& flags, CompletionRequest& request) {
  reject_unless_neutral(object, unsupported_settings());
  for (const char* name : kLengthFields)
    request.max_tokens = whole_field(object, name, 0, kNoTokenLimit).value_or(request.max_tokens);
  SamplerSettings& sampler = request.sampler;
  sampler = defaults.resolve(read_sampling(object, flags), sampler);
  read_real(object, "presence_penalty", -2, 2, sampler.presence_penalty);
  read_real(object, "frequency_penalty", -2, 2, sampler.frequency_penalty);
  if (const ParsedJson* biases = given_field(object, "logit_bias"))
    sampler.biases = read_biases(*biases);
  if (const std::optional<int64_t> seed = whole_field(object, "seed", INT64_MIN, INT64_MAX)) {
    sampler.seed = *seed;
    sampler.sample = 0;
  }
  if (const ParsedJson* stop = given_field(object, "stop")) {
    request.stop_texts.clear();
    for (const ParsedJson& text : stop->is_array() ? *stop : ParsedJson::array({*stop})) {
      if (!text.is_string())
        reject("stop is {}, expected a string or a list of them", excerpt(*stop));
      request.stop_texts.push_back(text);
    }
    check_stop_texts(request.stop_texts);
  }
}

void check_stop_texts(const std::vector<std::string>& texts) {
  constexpr std::size_t kMostTexts = 64;
  constexpr std::size_t kLongestStop = 256;
  if (texts.size() > kMostTexts)
    reject("there are {} stop texts, and the limit is {}", texts.size(), kMostTexts);
  for (const std::string& text : texts) {
    if (text.empty() || text.size() > kLongestStop || utf8_length(text) < text.size())
      reject("a stop text must have from 1 to {} bytes of UTF-8", kLongestStop);
  }
}

}  // namespace kiln
