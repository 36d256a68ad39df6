// The only file that sees XGrammar.

#include "infer/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/check.h"
#include "infer/usable_tokens.h"

namespace xgrammar {

// XGrammar calls these two under its own names. It warns where it drops a part of a schema, after
// which an answer could break the schema, so a warning is a refusal too.
// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

/// The first since it was cleared. XGrammar logs from a destructor, which may not throw.
thread_local std::string first_warning;

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (first_warning.empty()) first_warning = message;
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace xgrammar

namespace kiln {
namespace {

using Words = std::vector<int32_t>;

/// One answer's place in its grammar. A thread of its own finds each mask.
class GrammarConstraint final : public TokenConstraint {
 public:
  /// Each mask is cut down to `usable`.
  GrammarConstraint(const xgrammar::CompiledGrammar& grammar,
                    const std::shared_ptr<const UsableTokens>& usable) {
    try {
      std::thread([work = work_, grammar, usable] { work->run(grammar, *usable); }).detach();
    } catch (const std::system_error&) {
      work_->state = State::kStuck;  // The other answers go on.
    }
  }
  GrammarConstraint(const GrammarConstraint&) = delete;
  GrammarConstraint& operator=(const GrammarConstraint&) = delete;
  ~GrammarConstraint() override {
    const std::scoped_lock lock(work_->mutex);
    work_->is_abandoned = true;
    work_->changed.notify_all();
  }

  State await_mask(Clock::time_point deadline) override {
    constexpr std::chrono::seconds kLongestMask(10);
    std::unique_lock lock(work_->mutex);
    work_->changed.wait_until(lock, deadline, [&] { return work_->state != State::kPending; });
    const bool is_overdue = work_->state == State::kPending && Clock::now() - asked_ > kLongestMask;
    return is_overdue ? State::kStuck : work_->state;
  }
  [[nodiscard]] std::span<const int32_t> mask() const override { return work_->mask; }
  void accept(int32_t id) override {
    asked_ = Clock::now();
    const std::scoped_lock lock(work_->mutex);
    work_->token = id;
    work_->state = State::kPending;
    work_->changed.notify_all();
  }

 private:
  /// The thread may outlive the answer, if a mask is slow.
  struct Work {
    std::mutex mutex;
    std::condition_variable changed;
    State state = State::kPending;
    bool is_abandoned = false;
    // While the state is pending, only the thread touches these two.
    int32_t token = 0;
    Words mask;

    void run(const xgrammar::CompiledGrammar& grammar, const UsableTokens& usable) try {
      xgrammar::GrammarMatcher matcher(grammar);
      bool has_mask = fill_mask(matcher, usable.at_start());
      while (publish(has_mask))
        has_mask = matcher.AcceptToken(token) && !matcher.IsTerminated() &&
                   fill_mask(matcher, usable.after(token));
    } catch (const std::exception&) {
      publish(false);
    }

    /// Returns whether any token is allowed.
    bool fill_mask(xgrammar::GrammarMatcher& matcher, const Words& usable) {
      mask.resize(usable.size());
      int64_t size = std::ssize(mask);
      DLTensor view{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &size, nullptr, 0};
      matcher.FillNextTokenBitmask(&view);
      std::ranges::transform(mask, usable, mask.begin(), std::bit_and());
      return std::ranges::any_of(mask, std::identity());
    }

    /// Hands over the mask, and returns true once the next token has come.
    bool publish(bool has_mask) {
      std::unique_lock lock(mutex);
      state = has_mask ? State::kReady : State::kStuck;
      changed.notify_all();
      if (has_mask) changed.wait(lock, [&] { return is_abandoned || state == State::kPending; });
      return has_mask && !is_abandoned;
    }
  };

  std::shared_ptr<Work> work_ = std::make_shared<Work>();
  Clock::time_point asked_ = Clock::now();
};

/// What a tokenizer's grammars share. It takes a moment to make, so that waits for the first one.
struct PreparedTokens {
  PreparedTokens(const std::vector<std::string>& token_bytes,
                 const std::vector<int32_t>& stop_tokens)
      : info(token_bytes, xgrammar::VocabType::RAW, std::nullopt, stop_tokens),
        for_raw(std::make_shared<UsableTokens>(token_bytes, true)),
        for_json(std::make_shared<UsableTokens>(token_bytes, false)) {}

  xgrammar::TokenizerInfo info;
  std::shared_ptr<const UsableTokens> for_raw, for_json;
};

xgrammar::CompiledGrammar compiled(const std::string& structural_tag,
                                   const xgrammar::TokenizerInfo& info) try {
  xgrammar::first_warning.clear();
  // It compiles on this thread alone, with no cache, and leaves each state's mask until it is
  // needed.
  xgrammar::CompiledGrammar grammar =
      xgrammar::GrammarCompiler(info, 1, false, -1, true).CompileStructuralTag(structural_tag);
  if (!xgrammar::first_warning.empty()) throw std::runtime_error(xgrammar::first_warning);
  return grammar;
} catch (const std::runtime_error& error) {
  constexpr std::size_t kLongestReason = 400;
  reject("an answer cannot be held to the schema: {}",
         repaired_utf8(std::string_view(error.what()).substr(0, kLongestReason)));
}

}  // namespace

struct GrammarCompiler::State {
  Tokenizer tokenizer;
  std::vector<int32_t> stop_tokens;
  std::function<void(const std::string&)> vet;
  std::mutex mutex{};
  std::optional<PreparedTokens> tokens{};
  std::map<std::string, xgrammar::CompiledGrammar> kept{};
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, std::vector<int32_t> stop_tokens,
                                 std::function<void(const std::string&)> vet)
    : state_(new State{std::move(tokenizer), std::move(stop_tokens), std::move(vet)}) {}

ConstraintFactory GrammarCompiler::compile(const GrammarSource& source) const {
  constexpr std::size_t kMostKept = 64;
  State& state = *state_;
  if (!state.tokenizer.has_token_bytes())
    reject("a schema needs a tokenizer that spells its tokens");
  std::unique_lock lock(state.mutex);
  if (!state.tokens)
    state.tokens.emplace(state.tokenizer.vocabulary().token_bytes, state.stop_tokens);
  const PreparedTokens& tokens = *state.tokens;
  auto found = state.kept.find(source.structural_tag);
  if (found == state.kept.end()) {
    lock.unlock();
    if (state.vet) state.vet(source.structural_tag);
    const xgrammar::CompiledGrammar fresh = compiled(source.structural_tag, tokens.info);
    lock.lock();
    if (state.kept.size() == kMostKept) state.kept.clear();
    found = state.kept.emplace(source.structural_tag, fresh).first;
  }
  return [grammar = found->second,
          usable = source.has_raw_strings ? tokens.for_raw : tokens.for_json] {
    return std::make_unique<GrammarConstraint>(grammar, usable);
  };
}

}  // namespace kiln
