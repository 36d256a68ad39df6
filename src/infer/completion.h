#pragma once

#include <condition_variable>
#include <mutex>

#include <memory>
#include "infer/sampler.h"
#include "infer/token_constraint.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// As `max_tokens`, it leaves only a stop or the context to end an answer.
inline constexpr int64_t kNoTokenLimit = INT32_MAX;

struct CompletionRequest {
  std::vector<int32_t> prompt{};
  int64_t max_tokens = 128;
  SamplerSettings sampler{};
  std::vector<int32_t> stop_tokens{};
  std::vector<std::string>
      stop_texts{};  ///< The text ends before the first of these. None is empty.
  /// If set, each token gets its log-probability, and those of so many of the likeliest tokens.
  std::optional<int64_t> logprobs{};
  bool scores_prompt = false;  ///< The prompt's tokens after its first get log-probabilities too.
  /// A prompt that is longer than the context loses its start, and whenever the context is full,
  /// its older half goes. Otherwise the answer ends there.
  bool slides = false;
  /// Is called once for each answer, when that starts to run.
  std::function<std::unique_ptr<TokenConstraint>()> constraint{};
  int32_t adapter = 0;  ///< 0 is the model itself, and the generator's adapters count from 1.
  /// Only requests with the same salt and the same adapter share pages of the cache.
  std::string cache_salt{};
};

enum class Finish : uint8_t { kNo, kStop, kLength, kCancelled, kNotFinite, kConstraintFailed };

/// Returns OpenAI's word for it, or throws if the model or the constraint has failed.
[[nodiscard]] std::string_view finish_reason(Finish finish);

/// What a completion has gained since it was last asked.
struct CompletionPart {
  std::vector<ScoredToken> prompt_scores{};
  std::vector<ScoredToken> tokens{};  ///< A stop token is among them, but not in the text.
  std::string text{};                 ///< Whole characters, and none that may begin a stop text.
  Finish finish = Finish::kNo;
  int64_t cached_tokens = 0;  ///< Of the prompt, that an earlier sequence had left in the cache.

  [[nodiscard]] bool is_empty() const {
    return prompt_scores.empty() && tokens.empty() && text.empty() && finish == Finish::kNo;
  }
  void append(const CompletionPart& later);
};

/// One answer as it grows. A generator adds to it, and another thread may read it meanwhile.
class Completion {
 public:
  Completion(const Tokenizer& tokenizer, CompletionRequest request);
  /// One that has only tokens, and no text.
  explicit Completion(CompletionRequest request) : request_(std::move(request)) {}

  [[nodiscard]] const CompletionRequest& request() const { return request_; }
  [[nodiscard]] bool has_ended() const;

  void set_cached_tokens(int64_t count);
  void add_prompt_score(ScoredToken token);
  /// Ends it if the token completes a stop text, is a stop token, or is the last that was asked
  /// for.
  void add(ScoredToken token);
  /// Wakes a reader that waits in `take`, if there is something to take. That is slow beside `add`,
  /// which therefore leaves it to the caller.
  void wake_reader();
  /// Does nothing if it has ended already.
  void end(Finish finish);

  /// Waits up to so long for something new. Only one part has the `finish`.
  [[nodiscard]] CompletionPart take(std::chrono::milliseconds wait = {});

 private:
  /// The prompt's scores come all at once, with the first token.
  [[nodiscard]] bool is_ready() const { return has_ended_ || !untaken_.tokens.empty(); }
  /// Returns whether a stop text has appeared.
  bool add_text(const std::string& text);
  std::string finish_text() { return decoder_ ? decoder_->finish() : ""; }
  void end_while_locked(Finish finish);

  CompletionRequest request_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<TextDecoder> decoder_;
  std::string held_;  ///< The end of the text, which may yet turn out to begin a stop text.
  CompletionPart untaken_;
  int64_t count_ = 0;
  bool has_ended_ = false;
};

}  // namespace kiln
