#include "infer/batch_generator.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {

PromptTooLong::PromptTooLong(int64_t tokens, int64_t context)
    : InputError(
          fmt::format("the prompt has {} tokens, and the context holds {}", tokens, context)) {}

/// A model that the generator has brought to the device itself.
struct BatchGenerator::Loaded {
  Loaded(const Compute& compute, const InferenceWeights& source, const BatchLimits& limits)
      : sizes(step_sizes_that_fit(compute, source, limits)),
        workspace(compute, generation_bytes(compute, source, sizes)),
        weights(source.load(workspace.executor())) {}

  StepSizes sizes;
  Workspace workspace;
  Weights weights;
};

BatchGenerator::BatchGenerator(const Compute& compute, const ModelSource& model, int64_t vocab,
                               const BatchLimits& limits, const std::vector<ModelSource>& adapters)
    : BatchGenerator(
          std::make_shared<Loaded>(compute, InferenceWeights(compute, model, adapters), limits),
          vocab, limits) {}

BatchGenerator::BatchGenerator(std::shared_ptr<Loaded> loaded, int64_t vocab,
                               const BatchLimits& limits)
    : loaded_(std::move(loaded)),
      model_vocab_(loaded_->weights.config().vocab),
      vocab_(std::min(vocab, model_vocab_)),
      is_recurrent_(loaded_->weights.config().is_recurrent()),
      shares_prefixes_(limits.shares_prefixes && !is_recurrent_),

      sizes_(loaded_->sizes),
      runner_(loaded_->workspace.executor(), loaded_->weights, sizes_, vocab_),
      pool_(sizes_.pages, sizes_.sequences == 1) {
  if (limits.prefix_cache) prefix_cache_.emplace(pool_, runner_, sizes_);
}

BatchGenerator::BatchGenerator(Executor& executor, const Weights& weights, int64_t vocab,
                               const BatchLimits& limits,
                               std::shared_ptr<StepRunner::Recordings> kept)
    : model_vocab_(weights.config().vocab),
      vocab_(std::min(vocab, model_vocab_)),
      is_recurrent_(weights.config().is_recurrent()),
      shares_prefixes_(limits.shares_prefixes && !is_recurrent_),
      sizes_(step_sizes(executor.backend(), weights.config(), limits)),
      runner_(executor, weights, sizes_, vocab_, std::move(kept)),
      pool_(sizes_.pages, sizes_.sequences == 1) {}

void BatchGenerator::check(const CompletionRequest& request) const {
  const std::vector<int32_t>& prompt = request.prompt;
  if (prompt.empty()) reject("the prompt is empty");
  if (std::ssize(prompt) > context() && !request.slides)
    throw PromptTooLong(std::ssize(prompt), context());
  for (const int32_t id : prompt) {
    if (id < 0 || id >= model_vocab_)
      reject("the prompt has the id {}, and the model's vocabulary ends at {}", id,
             model_vocab_ - 1);
  }
  for (const auto& [id, bias] : request.sampler.biases) {
    if (id >= vocab_)
      reject("logit_bias has the id {}, and the vocabulary ends at {}", id, vocab_ - 1);
  }
}

void BatchGenerator::add(std::shared_ptr<Completion> completion) {
  check(completion->request());
  std::vector<int32_t> prompt = completion->request().prompt;
  const int64_t start = std::max<int64_t>(std::ssize(prompt) - context(), 0);
  std::string owner =
      fmt::format("{} {}", completion->request().adapter, completion->request().cache_salt);
  waiting_.push_back(
      {std::move(completion), std::move(prompt), start, arrivals_++, std::move(owner)});
}

bool BatchGenerator::take_pages(Sequence& sequence, int64_t ahead) {
  const bool had_none = sequence.pages.empty();
  if (had_none && prefix_cache_) prefix_cache_->recall(sequence);
  if (pool_.grow(sequence.pages, ceil_div(sequence.length() + ahead, kPageTokens))) return true;
  if (had_none) release_pages(sequence);
  return false;
}

void BatchGenerator::release_pages(Sequence& sequence) {
  pool_.release(sequence.pages);
  sequence.remembered = {};
  sequence.snapshot.reset();
  sequence.cached = 0;
}

void BatchGenerator::update_batch() {
  if (prefix_cache_) {
    for (Sequence& sequence : running_) prefix_cache_->remember(sequence);
  }
  for (std::deque<Sequence>* list : {&running_, &waiting_}) {
    for (auto sequence = list->begin(); sequence != list->end();) {
      const bool has_ended = sequence->completion->has_ended();
      if (has_ended) release_pages(*sequence);
      sequence = has_ended ? list->erase(sequence) : sequence + 1;
    }
  }
  // Any sequence fits in the cache alone, so the oldest always goes on.
  for (std::size_t i = 0; i < running_.size();) {
    if (take_pages(running_[i])) {
      ++i;
      continue;
    }
    release_pages(running_.back());
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
  start_waiting_sequences();
  if (prefix_cache_) {
    for (Sequence& sequence : running_) prefix_cache_->restore_states(sequence);
  }
  if (shares_prefixes_) share_prefixes();
}

void BatchGenerator::start(Sequence sequence) {
  std::vector<bool> is_taken(sizes_.sequences + 1);
  is_taken[StepRunner::kSpareSlot] = true;
  for (const Sequence& other : running_) is_taken[other.slot] = true;
  sequence.slot =
      static_cast<int32_t>(std::find(is_taken.begin(), is_taken.end(), false) - is_taken.begin());
  sequence.has_sent_rules = false;
  if (sequence.generated() == 0) sequence.completion->set_cached_tokens(sequence.cached);
  if (sequence.request().constraint && !sequence.constraint)
    sequence.constraint = sequence.request().constraint();
  running_.push_back(std::move(sequence));
}

void BatchGenerator::start_waiting_sequences() {
  const auto has_place = [&] { return std::ssize(running_) < sizes_.sequences; };
  while (!waiting_.empty() && has_place() && take_pages(waiting_.front())) {
    start(std::move(waiting_.front()));
    waiting_.pop_front();
  }
  // Short prompts pass a long one that waits for pages, but only while an older sequence runs, so
  // that its own turn comes. None passes a sequence that has had to give up its pages.
  if (waiting_.empty() || waiting_.front().generated() > 0) return;
  const auto is_older = [&](const Sequence& other) {
    return other.arrival < waiting_.front().arrival;
  };
  if (std::ranges::none_of(running_, is_older)) return;
  for (auto next = waiting_.begin() + 1; next != waiting_.end() && has_place();) {
    const bool starts = next->length() <= sizes_.step_tokens && take_pages(*next);
    if (starts) start(std::move(*next));
    next = starts ? waiting_.erase(next) : next + 1;
  }
}

void BatchGenerator::share_prefixes() {
  for (std::size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = running_[i];
    sequence.awaited_pages = 0;
    if (i == 0 || sequence.is_generating() || sequence.request().scores_prompt) continue;
    const Sequence& older = running_[i - 1];
    if (older.owner != sequence.owner) continue;
    const std::span own = std::span(sequence.tokens).subspan(sequence.start);
    const auto differs =
        std::ranges::mismatch(own, std::span(older.tokens).subspan(older.start)).in1;
    // Neither one's last token is shared, since each has yet to add it to the cache.
    const int64_t pages =
        std::min({differs - own.begin(), sequence.length() - 1, older.length() - 1}) / kPageTokens;
    if (pages * kPageTokens <= sequence.cached) continue;
    // If the neighbour awaits a longer prefix, the sequence that reads that one has these pages
    // first.
    std::size_t donor = i - 1;
    while (running_[donor].awaited_pages > pages) --donor;
    if (running_[donor].cached < pages * kPageTokens) {
      sequence.awaited_pages = pages;
      continue;
    }
    pool_.share(running_[donor].pages, pages, sequence.pages);
    sequence.cached = pages * kPageTokens;
  }
}

std::vector<std::pair<Sequence*, int64_t>> BatchGenerator::reading_order() {
  std::vector<std::pair<Sequence*, int64_t>> order;
  std::vector<Sequence*> readers;
  // Sequences that are generating come first, so that no prompt holds them up.
  for (Sequence& sequence : running_) {
    if (sequence.awaited_pages > 0) continue;
    if (sequence.is_generating()) {
      order.emplace_back(&sequence, 1);
    } else {
      readers.push_back(&sequence);
    }
  }
  if (readers.empty()) return order;
  // Prompts go by what is left of them, shortest first. Up to half of a step is kept for the oldest
  // prompt, so that a stream of short ones cannot starve it.
  const auto unread = [](const Sequence* each) { return each->length() - each->cached; };
  const Sequence* oldest = readers.front();
  std::ranges::sort(readers, {},
                    [&](const Sequence* each) { return std::pair(unread(each), each->arrival); });
  const int64_t room = sizes_.step_tokens - std::ssize(order);
  int64_t share = room - std::min(unread(oldest), room / 2);
  for (Sequence* reader : readers) {
    if (reader == oldest) share = INT32_MAX;
    order.emplace_back(reader, std::min(unread(reader), share));
    share -= order.back().second;
  }
  return order;
}

std::vector<BatchGenerator::Row> BatchGenerator::next_rows() {
  std::vector<Row> rows;
  int64_t logits = 0;
  for (const auto& [sequence, most] : reading_order()) {
    const int64_t end = std::min({sequence->cached + most, sequence->length() - 1,
                                  prefix_cache_ ? prefix_cache_->next_stop(*sequence) : INT32_MAX});
    for (int64_t position = sequence->cached; position < end; ++position) {
      logits += sequence->wants_logits(position) ? 1 : 0;
      if (std::ssize(rows) == sizes_.step_tokens || logits > sizes_.step_logits) return rows;
      rows.push_back({sequence, position});
    }
  }
  return rows;
}

bool BatchGenerator::read() {
  if (running_.empty()) return false;
  Sequence& first = running_.front();
  const int64_t whole = std::min(first.length() - 1, runner_.prefill_limit());
  if (first.cached == 0 && whole > 0 && !first.request().scores_prompt) {
    runner_.prefill(first.first_tokens(whole));
    first.cached = whole;
    return true;
  }
  std::vector<StepRunner::Row> inputs;
  std::vector<int32_t> wanted;
  std::vector<Row> with_results;
  for (const Row& row : next_rows()) {
    if (row.sequence->wants_logits(row.position)) {
      wanted.push_back(static_cast<int32_t>(inputs.size()));
      with_results.push_back(row);
    }
    inputs.push_back(row.sequence->row(row.position));
    ++row.sequence->cached;
  }
  if (inputs.empty()) return false;
  score_prompts(with_results, runner_.read(inputs, wanted));
  return true;
}

void BatchGenerator::score_prompts(const std::vector<Row>& rows, const Tensor& logits) {
  std::vector<ScoredToken> results(rows.size(), {kNotFiniteToken});
#pragma omp parallel for schedule(dynamic) if (rows.size() > 1)
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const Sequence& sequence = *rows[i].sequence;
    const Tensor own = logits.slice(i, 1).flat().slice(0, model_vocab_);
    if (is_all_finite(own))
      results[i] = score_token(elements<float>(own), sequence.row(rows[i].position + 1).token,
                               sequence.request().logprobs.value_or(0));
  }
  for (std::size_t i = 0; i < rows.size(); ++i) {
    Completion& completion = *rows[i].sequence->completion;
    results[i].id == kNotFiniteToken ? completion.end(Finish::kNotFinite)
                                     : completion.add_prompt_score(results[i]);
    ++rows[i].sequence->scored;
  }
}

void BatchGenerator::append(Sequence& sequence, const ScoredToken& token) {
  Completion& completion = *sequence.completion;
  if (token.id == kNotFiniteToken) {
    completion.end(Finish::kNotFinite);
    return;
  }
  sequence.tokens.push_back(token.id);
  if (sequence.request().max_tokens == 0) completion.end(Finish::kLength);
  completion.add(token);
  if (sequence.constraint && !completion.has_ended()) sequence.constraint->accept(token.id);
  if (sequence.length() <= context()) return;
  if (!sequence.request().slides) completion.end(Finish::kLength);
  sequence.start = std::ssize(sequence.tokens) - ceil_div(context(), 2);
  release_pages(sequence);
}

std::vector<BatchGenerator::Row> BatchGenerator::joining_rows() {
  if (std::ranges::none_of(running_, &Sequence::is_generating)) return {};
  std::vector<Row> rows = next_rows();
  const auto is_scored = [](const Row& row) { return row.sequence->wants_logits(row.position); };
  if (std::ssize(rows) > StepRunner::kMostPromptRows || std::ranges::any_of(rows, is_scored))
    rows.clear();
  return rows;
}

void BatchGenerator::await_masks(std::vector<Sequence*>& sequences) {
  // A mask usually takes far less than this. One that has been late once is not waited for again,
  // unless there is nothing else to do.
  const auto now = std::chrono::steady_clock::now();
  const auto deadline = now + std::chrono::milliseconds(1);
  const bool is_idle = std::ranges::all_of(running_, &Sequence::mask_is_late);
  std::erase_if(sequences, [&](Sequence* sequence) {
    using enum TokenConstraint::State;
    if (!sequence->constraint) return false;
    const auto state =
        sequence->constraint->await_mask(sequence->mask_is_late && !is_idle ? now : deadline);
    sequence->mask_is_late = state == kPending;
    if (state == kStuck) sequence->completion->end(Finish::kConstraintFailed);
    return state != kReady;
  });
}

StepRunner::Decoded BatchGenerator::decoded_row(Sequence& sequence, int64_t steps) {
  const CompletionRequest& request = sequence.request();
  const SamplerSettings& sampler = request.sampler;
  StepRunner::Decoded row{.row = sequence.row(sequence.cached),
                          .sampling = RowSampling::of(sampler.sampling, sampler.min_p),
                          .draws = {},
                          .penalties = sampler.penalties(),
                          .logprobs = request.logprobs};
  for (int64_t step = 0; step < steps; ++step)
    row.draws.push_back(sampler.draw(sequence.generated() + step));
  if (!sampler.changes_logits() && !sequence.constraint) return row;
  row.rules_slot = sequence.slot - 1;
  if (!std::exchange(sequence.has_sent_rules, true))
    runner_.rules().start(row.rules_slot, sequence.tokens, request.prompt.size(), sampler);
  if (sequence.constraint) runner_.rules().set_mask(row.rules_slot, sequence.constraint->mask());
  return row;
}

void BatchGenerator::decode(const std::vector<Row>& joining) {
  std::vector<Sequence*> sequences;
  int64_t steps = sizes_.burst;
  for (Sequence& sequence : running_) {
    const int64_t joined = std::ranges::count(joining, &sequence, &Row::sequence);
    // A state takes its tokens in order, and a step has the rows of prompts last.
    const bool waits = is_recurrent_ && joined > 0;
    const bool decodes = sequence.cached + joined + 1 == sequence.length() && !waits;
    if (decodes) sequences.push_back(&sequence);
    const int64_t left = sequence.request().max_tokens - sequence.generated();
    // A prompt that is still being read gets its turn after each step, and a constraint its token.
    steps = std::min({steps, decodes && !sequence.constraint ? std::max<int64_t>(left, 1) : 1,
                      context() + 1 - sequence.length()});
  }
  await_masks(sequences);
  if (sequences.empty()) {
    if (!joining.empty()) read();
    return;
  }
  if (!std::ranges::all_of(sequences, [&](Sequence* each) { return take_pages(*each, steps - 1); }))
    steps = 1;
  std::vector<StepRunner::Row> prompt_rows;
  for (const Row& row : joining) {
    prompt_rows.push_back(row.sequence->row(row.position));
    ++row.sequence->cached;
  }
  std::vector<StepRunner::Decoded> rows;
  rows.reserve(sequences.size());
  for (Sequence* sequence : sequences) rows.push_back(decoded_row(*sequence, steps));
  const std::vector<std::vector<ScoredToken>> picked = runner_.decode(rows, prompt_rows, steps);
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    for (const ScoredToken& token : picked[i]) {
      ++sequences[i]->cached;
      append(*sequences[i], token);
      if (token.id == kNotFiniteToken) break;
    }
  }
}

void BatchGenerator::step() {
  update_batch();
  const std::vector<Row> joining = joining_rows();
  if (joining.empty()) read();
  decode(joining);
}

void BatchGenerator::read_prompts() {
  for (update_batch(); read();) update_batch();
}

void BatchGenerator::clear() {
  for (const std::deque<Sequence>* list : {&running_, &waiting_}) {
    for (const Sequence& sequence : *list) sequence.completion->end(Finish::kCancelled);
  }
  update_batch();
}

CompletionPart complete(BatchGenerator& generator, const Tokenizer& tokenizer,
                        const CompletionRequest& request,
                        const std::function<bool(std::string_view)>& on_text) {
  generator.clear();  // An earlier call may have ended in an exception.
  const auto completion = std::make_shared<Completion>(tokenizer, request);
  generator.add(completion);
  CompletionPart whole;
  while (whole.finish == Finish::kNo) {
    generator.step();
    const CompletionPart part = completion->take();
    whole.append(part);
    const bool goes_on = !on_text || on_text(part.text);
    if (!goes_on && whole.finish == Finish::kNo) whole.finish = Finish::kCancelled;
  }
  return whole;
}

void complete_all(BatchGenerator& generator, const Tokenizer& tokenizer,
                  const std::vector<CompletionRequest>& requests,
                  const std::function<void(std::size_t, const CompletionPart&)>& use) {
  constexpr int64_t kMostQueued = 1024;
  generator.clear();
  std::deque<std::shared_ptr<Completion>> unused;
  for (std::size_t added = 0, used = 0; used < requests.size(); generator.step()) {
    while (added < requests.size() && generator.size() < kMostQueued)
      generator.add(
          unused.emplace_back(std::make_shared<Completion>(tokenizer, requests[added++])));
    for (; !unused.empty() && unused.front()->has_ended(); unused.pop_front())
      use(used++, unused.front()->take());
  }
}

}  // namespace kiln
