#include "infer/batch_generator.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"
#include "model/transformer.h"
#include "system/log.h"

namespace kiln {
namespace {

constexpr int64_t kPageTokens = 32;
constexpr int64_t kUsualSequence = 2048;

/// A copy on the device, or nothing for no ids.
Tensor upload_ids(Executor& executor, const std::vector<int32_t>& ids, const Shape& shape) {
  if (ids.empty()) return {};
  Tensor device = executor.allocate(shape, DType::kI32);
  const Tensor host = host_tensor(shape, DType::kI32);
  std::ranges::copy(ids, host.as<int32_t>());
  executor.backend().upload(host, device);
  return device;
}

void dry_step(Executor& executor, const Weights& weights, const KvCache& cache, int64_t rows,
              int64_t wanted) {
  const auto ids = [&](const Shape& shape) { return executor.allocate(shape, DType::kI32); };
  const Batch batch{.tokens = ids({rows, 1}),
                    .positions = ids({rows, 1}),
                    .page_tables = ids({rows, ceil_div(weights.config().context, kPageTokens)})};
  std::ignore = extend_sequences(executor, weights, batch, cache, ids({1, wanted}));
}

}  // namespace

BatchGenerator::Sizes BatchGenerator::plan(const Compute& compute, const InferenceWeights& source,
                                           const BatchLimits& limits) {
  const Config& config = source.config();
  // Beside a token for each sequence, a step has room for a part of a prompt. That part is short
  // enough that the others hardly notice it.
  const int64_t step_tokens = limits.sequences + (compute.backend->info().is_gpu ? 1024 : 128);
  const int64_t step_logits = limits.sequences + 64;
  const int64_t weight_bytes =
      plan_bytes(compute, [&](Executor& executor) { std::ignore = source.load(executor); });
  const int64_t with_step = plan_bytes(compute, [&](Executor& executor) {
    const Weights weights = source.load(executor);
    const KvCache cache(executor, weights, 1, kPageTokens);
    dry_step(executor, weights, cache, step_tokens, step_logits);
    dry_step(executor, weights, cache, 1, 1);
  });
  // Smaller steps place their tensors otherwise, and leave other gaps.
  const int64_t fixed_bytes =
      weight_bytes + 2 * (with_step - weight_bytes) + config.layers * kAlignment;
  const int64_t page_bytes =
      config.layers * kPageTokens * 2 * config.kv_heads * config.head_size * size_of(compute.dtype);
  const int64_t longest_pages = ceil_div(std::min(config.context, limits.longest), kPageTokens);
  const int64_t usual_pages =
      std::max(longest_pages, limits.sequences * kUsualSequence / kPageTokens);
  const int64_t room =
      std::max<int64_t>((usable_bytes(*compute.backend) - fixed_bytes) / 2 / page_bytes, 1);
  const int64_t pages = std::min(
      limits.sequences * longest_pages,
      limits.cache_mib ? (*limits.cache_mib << 20) / page_bytes : std::min(usual_pages, room));
  if (pages == 0)
    reject("--cache-memory is too small: {} tokens take {}", kPageTokens, format_bytes(page_bytes));
  if (pages < longest_pages)
    notice_once(
        fmt::format("the cache has room for sequences of {} tokens at most", pages * kPageTokens));
  return {limits.sequences,
          step_tokens,
          step_logits,
          pages,
          std::min(config.context, pages * kPageTokens),
          fixed_bytes + pages * page_bytes};
}

BatchGenerator::BatchGenerator(const Compute& compute, const ModelSource& model, int64_t vocab,
                               const BatchLimits& limits)
    : BatchGenerator(compute, InferenceWeights(compute, model), vocab, limits) {}

BatchGenerator::BatchGenerator(const Compute& compute, const InferenceWeights& source,
                               int64_t vocab, const BatchLimits& limits)
    : vocab_(std::min(vocab, source.config().vocab)),
      sizes_(plan(compute, source, limits)),
      workspace_(compute, sizes_.bytes),
      weights_(source.load(workspace_.executor())),
      cache_(workspace_.executor(), weights_, sizes_.pages, kPageTokens),
      free_pages_(sizes_.pages) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  compute.backend->synchronize();  // Decoding reads the weights early, so they must be in place.
}

void BatchGenerator::check(const CompletionRequest& request) const {
  const std::vector<int32_t>& prompt = request.prompt;
  if (prompt.empty()) reject("the prompt is empty");
  if (std::ssize(prompt) > context())
    reject("the prompt has {} tokens, and the context holds {}", prompt.size(), context());
  const int64_t vocab = weights_.config().vocab;
  for (const int32_t id : prompt) {
    if (id < 0 || id >= vocab)
      reject("the prompt has the id {}, and the model's vocabulary ends at {}", id, vocab - 1);
  }
}

void BatchGenerator::add(std::shared_ptr<Completion> completion) {
  check(completion->request());
  std::vector<int32_t> prompt = completion->request().prompt;
  waiting_.push_back({std::move(completion), std::move(prompt)});
}

bool BatchGenerator::Sequence::wants_logits(int64_t position) const {
  const CompletionRequest& request = completion->request();
  return position + 1 == std::ssize(tokens) || (request.scores_prompt && position + 1 >= scored &&
                                                position + 1 < std::ssize(request.prompt));
}

bool BatchGenerator::take_pages(Sequence& sequence) {
  const int64_t lacking =
      ceil_div(std::ssize(sequence.tokens), kPageTokens) - std::ssize(sequence.pages);
  if (lacking > std::ssize(free_pages_)) return false;
  sequence.pages.insert(sequence.pages.end(), free_pages_.rbegin(), free_pages_.rbegin() + lacking);
  free_pages_.resize(free_pages_.size() - lacking);
  return true;
}

void BatchGenerator::release_pages(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.begin(), sequence.pages.end());
  sequence.pages.clear();
  sequence.cached = 0;
}

void BatchGenerator::update_batch() {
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
  while (!waiting_.empty() && std::ssize(running_) < sizes_.sequences &&
         take_pages(waiting_.front())) {
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

std::vector<BatchGenerator::Row> BatchGenerator::next_rows() {
  std::vector<Row> rows;
  int64_t logits = 0;
  // Those that are generating come first, so that no prompt holds them up.
  for (const bool generating : {true, false}) {
    for (Sequence& sequence : running_) {
      if ((sequence.cached + 1 == std::ssize(sequence.tokens)) != generating) continue;
      for (int64_t position = sequence.cached; position < std::ssize(sequence.tokens); ++position) {
        logits += sequence.wants_logits(position) ? 1 : 0;
        if (std::ssize(rows) == sizes_.step_tokens || logits > sizes_.step_logits) return rows;
        rows.push_back({&sequence, position});
      }
    }
  }
  return rows;
}

Tensor BatchGenerator::run_model(const std::vector<Row>& rows) {
  int64_t width = 0;
  for (const Row& row : rows) width = std::max(width, row.position / kPageTokens + 1);
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> tables;
  std::vector<int32_t> wanted;
  for (const auto& [sequence, position] : rows) {
    if (sequence->wants_logits(position)) wanted.push_back(static_cast<int32_t>(tokens.size()));
    tokens.push_back(sequence->tokens[position]);
    positions.push_back(static_cast<int32_t>(position));
    tables.insert(tables.end(), sequence->pages.begin(),
                  sequence->pages.begin() + position / kPageTokens + 1);
    tables.resize(tokens.size() * width);
  }
  Executor& executor = workspace_.executor();
  const int64_t count = std::ssize(rows);
  const Batch batch{.tokens = upload_ids(executor, tokens, {count, 1}),
                    .positions = upload_ids(executor, positions, {count, 1}),
                    .page_tables = upload_ids(executor, tables, {count, width})};
  const Tensor logits =
      extend_sequences(executor, weights_, batch, cache_,
                       upload_ids(executor, wanted, {1, std::max<int64_t>(std::ssize(wanted), 1)}));
  return logits ? executor.backend().download(logits).matrix() : Tensor();
}

void BatchGenerator::use_logits(const std::vector<Row>& rows, const Tensor& logits) const {
  std::vector<std::optional<ScoredToken>> results(rows.size());
#pragma omp parallel for schedule(dynamic) if (rows.size() > 1)
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const Sequence& sequence = *rows[i].sequence;
    const CompletionRequest& request = sequence.completion->request();
    const Tensor own = logits.slice(i, 1).flat().slice(0, weights_.config().vocab);
    if (!is_all_finite(own)) continue;
    const int64_t next = rows[i].position + 1;
    std::vector<float> allowed(own.as<float>(), own.as<float>() + vocab_);
    const int32_t id =
        next < std::ssize(sequence.tokens)
            ? sequence.tokens[next]
            : pick_token(allowed, sequence.tokens, request.prompt.size(), request.sampler);
    results[i] = request.logprobs ? score_token(elements<float>(own), id, *request.logprobs)
                                  : ScoredToken{id};
  }
  for (std::size_t i = 0; i < rows.size(); ++i) {
    Sequence& sequence = *rows[i].sequence;
    Completion& completion = *sequence.completion;
    const std::optional<ScoredToken>& token = results[i];
    if (!token) {
      completion.end(Finish::kNotFinite);
    } else if (rows[i].position + 1 < std::ssize(sequence.tokens)) {
      completion.add_prompt_score(*token);
      ++sequence.scored;
    } else {
      sequence.tokens.push_back(token->id);
      if (completion.request().max_tokens > 0) completion.add(*token);
      if (completion.request().max_tokens == 0 || std::ssize(sequence.tokens) > context())
        completion.end(Finish::kLength);
    }
  }
}

void BatchGenerator::step() {
  update_batch();
  std::vector<Row> rows = next_rows();
  if (rows.empty()) return;
  const Tensor logits = run_model(rows);
  for (const Row& row : rows) ++row.sequence->cached;
  std::erase_if(rows, [](const Row& row) { return !row.sequence->wants_logits(row.position); });
  use_logits(rows, logits);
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

BatchLimits limits_for(const std::vector<CompletionRequest>& requests, BatchLimits limits) {
  limits.sequences = std::clamp<int64_t>(std::ssize(requests), 1, limits.sequences);
  limits.longest = 1;
  for (const CompletionRequest& request : requests)
    limits.longest = std::max(limits.longest, std::ssize(request.prompt) + request.max_tokens);
  return limits;
}

}  // namespace kiln
