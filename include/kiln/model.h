#pragma once

// Tokenizers, models and generation. Bad input throws `InputError`, and any other failure `Error`.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/error.h"

namespace kiln::lm {

/// The library prints nothing. From now on it gives each line of its progress, notices and warnings
/// to `listener`, from any thread but one at a time. An empty function makes it silent again.
void set_log(std::function<void(std::string_view line)> listener);

/// `kAuto` takes a GPU if there is one.
enum class DeviceChoice : std::uint8_t { kAuto, kCpu, kCuda };
/// `kAuto` is bf16 on a GPU and fp32 on the CPU. `kFp8` is bf16, with FP8 for training's matmuls.
enum class PrecisionChoice : std::uint8_t { kAuto, kFp32, kBf16, kFp8 };

/// `kAuto` is nf4 for an adapter that was trained so, and otherwise `kNone`.
enum class QuantizeChoice : std::uint8_t { kAuto, kNone, kFp8, kInt4, kNf4 };

struct Message {
  std::string role;  ///< system, user, assistant or tool.
  std::string content;
};

struct Prompt {
  std::vector<std::int32_t> tokens{};
  std::vector<std::int32_t> stop_tokens{};  ///< The answer ends with any of these.
  bool is_chat = false;  ///< A chat's answer runs to its stop token, unless `max_tokens` is set.
};

/// Turns text and chats into tokens. Copies are cheap, and threads may share one.
class Tokenizer {
 public:
  /// Takes what `--tokenizer` does: gpt2, bytes, a hub id, or a tokenizer's file or folder.
  explicit Tokenizer(const std::string& spec);
  /// The same tokenizer, with the Jinja template in this file in the place of its own.
  [[nodiscard]] Tokenizer with_chat_template(const std::string& file) const;
  /// The same tokenizer, whose template gets the variables in this JSON object, such as
  /// `{"enable_thinking": false}`.
  [[nodiscard]] Tokenizer with_chat_template_kwargs(const std::string& json) const;

  [[nodiscard]] std::int64_t vocab_size() const;
  /// The text's own tokens, with no start token. Text that spells a special token stays text.
  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text) const;
  [[nodiscard]] std::string decode(std::span<const std::int32_t> tokens) const;

  /// A text to continue, after the start token if the model expects one. With `special_tokens`,
  /// text that spells a special token is that token.
  [[nodiscard]] Prompt text_prompt(std::string_view text, bool special_tokens = true) const;
  /// A chat in the chat template, up to where the assistant's next turn begins. A message that
  /// spells a special token stays text.
  [[nodiscard]] Prompt chat_prompt(const std::vector<Message>& messages) const;
  /// The same, from a JSON object with `messages` as OpenAI's interface has them, and if you like
  /// `tools` and `chat_template_kwargs`.
  [[nodiscard]] Prompt chat_prompt_from_json(std::string_view json) const;

 private:
  friend struct Access;
  struct State;
  explicit Tokenizer(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

/// A model and its tokenizer. Its weights are read only when a `Generator` needs them. Copies are
/// cheap.
class Model {
 public:
  /// Takes what `--model` does, such as a hub id, a folder, an adapter or a run directory. An empty
  /// `tokenizer` means the model's own, and an empty `base` the one that an adapter names.
  explicit Model(const std::string& spec, const std::string& tokenizer = {},
                 const std::string& base = {});

  [[nodiscard]] Tokenizer tokenizer() const;
  [[nodiscard]] std::int64_t parameter_count() const;
  [[nodiscard]] std::int64_t context_length() const;

 private:
  friend struct Access;
  struct State;

  std::shared_ptr<const State> state_;
};

/// Each member has the meaning, the range and the default of the flag of `kiln generate`. A
/// sampling value that is left empty is that of the model's generation_config.json.
struct AnswerSettings {
  std::optional<std::int64_t> max_tokens{};  ///< 128 for a text with no end of its own.
  std::optional<double> temperature{};       ///< 0 always takes the likeliest token.
  std::optional<std::int64_t> top_k{};
  std::optional<double> top_p{};
  std::optional<double> min_p{};
  std::optional<double> repetition_penalty{};
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::string> stop{};  ///< The answer ends before any of these texts.
  std::int64_t seed = 0;
};

enum class FinishReason : std::uint8_t {
  kStop,       ///< A stop token or a stop text came.
  kLength,     ///< It reached `max_tokens`, or the context is full.
  kCancelled,  ///< The callback returned false.
};

struct Answer {
  std::string text{};
  std::vector<std::int32_t> tokens{};  ///< A stop token is among them, but not in the text.
  FinishReason finish = FinishReason::kStop;
};

struct GeneratorSettings {
  DeviceChoice device = DeviceChoice::kAuto;
  PrecisionChoice precision = PrecisionChoice::kAuto;
  std::int64_t batch = 8;  ///< The most answers that are made at once.
  /// The memory for their keys and values. By default it holds 2048 tokens for each, if that fits.
  std::optional<std::int64_t> cache_mib{};
  /// Takes no sampling defaults from the model's generation_config.json.
  bool ignore_generation_config = false;
  QuantizeChoice quantize = QuantizeChoice::kAuto;
};

/// Is called after each step with the new text, which is whole UTF-8 characters and may be empty.
/// Returning false ends the answer.
using TextCallback = std::function<bool(std::string_view text)>;

/// A model's weights on a device. Use it from one thread at a time.
class Generator {
 public:
  explicit Generator(const Model& model, const GeneratorSettings& settings = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  /// The most tokens that a prompt and its answer can have, by the model and by the cache.
  [[nodiscard]] std::int64_t context_length() const;

  Answer generate(const Prompt& prompt, const AnswerSettings& settings = {},
                  const TextCallback& on_text = {});
  /// Answers the prompts side by side. Each gets other draws from the seed.
  [[nodiscard]] std::vector<Answer> generate_all(const std::vector<Prompt>& prompts,
                                                 const AnswerSettings& settings = {});

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace kiln::lm
