#include "infer/completion.h"

#include <algorithm>

#include "core/check.h"

namespace kiln {

std::string_view finish_reason(Finish finish) {
  if (finish == Finish::kNotFinite) fail("the model's logits are not finite");
  if (finish == Finish::kConstraintFailed)
    reject("the schema is too slow to follow, or allows no token that the model has");
  return finish == Finish::kLength ? "length" : "stop";
}

void CompletionPart::append(const CompletionPart& later) {
  prompt_scores.insert(prompt_scores.end(), later.prompt_scores.begin(), later.prompt_scores.end());
  tokens.insert(tokens.end(), later.tokens.begin(), later.tokens.end());
  text += later.text;
  cached_tokens += later.cached_tokens;
  if (later.finish != Finish::kNo) finish = later.finish;
}

Completion::Completion(const Tokenizer& tokenizer, CompletionRequest request)
    : request_(std::move(request)) {
  // A decoder takes the space off the start of a text, so it must see the prompt go by.
  std::ignore = decoder_.emplace(tokenizer).push(request_.prompt);
  std::ignore = finish_text();
}

bool Completion::has_ended() const {
  const std::scoped_lock lock(mutex_);
  return has_ended_;
}

void Completion::set_cached_tokens(int64_t count) {
  const std::scoped_lock lock(mutex_);
  untaken_.cached_tokens = count;
}

void Completion::add_prompt_score(ScoredToken token) {
  const std::scoped_lock lock(mutex_);
  untaken_.prompt_scores.push_back(std::move(token));
}

void Completion::add(ScoredToken token) {
  const std::scoped_lock lock(mutex_);
  if (has_ended_) return;
  const int32_t id = token.id;
  untaken_.tokens.push_back(std::move(token));
  if (std::ranges::count(request_.stop_tokens, id) > 0 ||
      (decoder_ && add_text(decoder_->push({&id, 1})))) {
    end_while_locked(Finish::kStop);
  } else if (++count_ >= request_.max_tokens) {
    end_while_locked(Finish::kLength);
  }
}

bool Completion::add_text(const std::string& text) {
  held_ += text;
  std::size_t stop = std::string::npos;
  for (const std::string& wanted : request_.stop_texts) stop = std::min(stop, held_.find(wanted));
  const auto may_begin_stop = [&](std::size_t from) {
    return std::ranges::any_of(request_.stop_texts, [&](std::string_view wanted) {
      return wanted.starts_with(std::string_view(held_).substr(from));
    });
  };
  std::size_t safe = 0;
  while (stop == std::string::npos && safe < held_.size() && !may_begin_stop(safe)) ++safe;
  untaken_.text += held_.substr(0, stop == std::string::npos ? safe : stop);
  held_.erase(0, stop == std::string::npos ? safe : stop + held_.size());
  if (stop != std::string::npos) std::ignore = finish_text();
  return stop != std::string::npos;
}

void Completion::end(Finish finish) {
  const std::scoped_lock lock(mutex_);
  if (!has_ended_) end_while_locked(finish);
  changed_.notify_all();
}

void Completion::end_while_locked(Finish finish) {
  untaken_.text += std::exchange(held_, {}) + finish_text();
  untaken_.finish = finish;
  has_ended_ = true;
}

void Completion::wake_reader() {
  const std::scoped_lock lock(mutex_);
  if (is_ready()) changed_.notify_all();
}

CompletionPart Completion::take(std::chrono::milliseconds wait) {
  std::unique_lock lock(mutex_);
  if (wait.count() > 0) changed_.wait_for(lock, wait, [this] { return is_ready(); });
  return is_ready() ? std::exchange(untaken_, {}) : CompletionPart();
}

}  // namespace kiln
