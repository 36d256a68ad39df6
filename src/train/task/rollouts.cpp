#include "train/task/rollouts.h"
#include <numeric>
#include "core/host_tensor.h"
#include "core/random.h"
#include "infer/batch_generator.h"
#include "system/progress_counter.h"

namespace kiln {
namespace {

int64_t longest_sequence(const ExampleSets& sets, const GrpoSettings& settings) {
  int64_t longest = 0;
  for (const Examples* set : {&sets.train, &sets.validation}) {
    for (int64_t i = 0; i < set->size(); ++i)
      longest = std::max(longest, std::ssize(set->prompt_of(i)));
  }
  return std::min(longest + settings.max_tokens - 1, sets.seq);
}

/// A step's rows in the order in which they are filled. The ranks take turns, a micro-batch at a
/// time.
std::vector<int64_t> filling_order(const TaskContext& context) {
  std::vector<int64_t> rows;
  for (int64_t turn = 0; std::ssize(rows) < context.rows(); ++turn) {
    const int ranks = context.group.ranks();
    const Span own = share_of(context.micro_batches, turn % ranks, ranks);
    for (int64_t row = 0; row < context.batch; ++row)
      rows.push_back((own.first + turn / ranks) * context.batch + row);
  }
  return rows;
}

}  // namespace

int64_t most_rows(const ExampleSets& problems, const GrpoSettings& settings) {
  return ceil_div(settings.prompts * settings.group,
                  problems.seq / longest_sequence(problems, settings));
}

Rollouts::Rollouts(const TaskContext& context, const ExampleSets& sets, GrpoSettings settings)
    : context_(context),
      sets_(sets),
      settings_(std::move(settings)),
      longest_(longest_sequence(sets, settings_)) {}

std::vector<Rollouts::Draw> Rollouts::own_draws(int64_t step, int64_t round) const {
  constexpr int64_t kSamplesOfRound = int64_t{1} << 56;
  const int64_t size = sets_.train.size();
  const Span own = share_of(settings_.prompts, context_.group.rank(), context_.group.ranks());
  std::vector<Draw> draws;
  for (int64_t i = own.first; i < own.end(); ++i) {
    const int64_t turn = step * settings_.prompts + i;
    const int64_t problem =
        permuted(turn % size, size,
                 {context_.seed, Purpose::kShuffle, static_cast<uint64_t>(turn / size),
                  static_cast<uint64_t>(round)});
    for (int64_t answer = 0; answer < settings_.group; ++answer)
      draws.push_back({problem, round * kSamplesOfRound + turn * settings_.group + answer});
  }
  return draws;
}

std::vector<Rollout> Rollouts::sample(const Examples& problems, const std::vector<Draw>& draws,
                                      float temperature, const Judge* judge) const {
  constexpr int64_t kMostAtOnce = 256;
  Executor& executor = context_.executor;
  const Tokenizer& tokenizer = problems.tokenizer;
  const int64_t at_once = ceil_div(settings_.prompts, context_.group.ranks()) * settings_.group;
  BatchGenerator generator(executor, context_.weights, tokenizer.vocab(),
                           {.sequences = std::min(at_once, kMostAtOnce),
                            .longest = longest_,
                            .burst = longest_burst(executor.backend()),
                            .graph = context_.graph},
                           recordings_);
  if (executor.dry()) return {};
  std::vector<CompletionRequest> requests;
  for (const auto& [problem, sample] : draws) {
    const std::span<const int32_t> prompt = problems.prompt_of(problem);
    // The model's own sampling values do not apply, since the loss is for its whole distribution.
    requests.push_back(
        {.prompt = {prompt.begin(), prompt.end()},
         .max_tokens = settings_.max_tokens,
         .sampler = {.sampling = {temperature}, .seed = context_.seed, .sample = sample},
         .stop_tokens = tokenizer.stop_tokens(),
         .logprobs = 0});
  }
  std::vector<Rollout> answers;
  std::vector<Attempt> attempts;
  complete_all(generator, tokenizer, requests, [&](std::size_t i, const CompletionPart& written) {
    note_progress();
    if (written.finish == Finish::kNotFinite) fail("the model's logits are not finite; lower --lr");
    Rollout& own = answers.emplace_back(
        Rollout{.problem = draws[i].problem, .is_cut = written.finish == Finish::kLength});
    for (const ScoredToken& token : written.tokens) {
      own.ids.push_back(token.id);
      own.logprobs.push_back(static_cast<float>(token.logprob));
    }
    if (judge != nullptr)
      attempts.push_back(judge->attempt(problems, own.problem, written.text, own.ids));
  });
  if (judge == nullptr) return answers;
  const std::vector<Scores> parts = judge->parts_of(attempts);
  for (std::size_t i = 0; i < answers.size(); ++i) answers[i].rewards = parts[i];
  return answers;
}

std::vector<Rollout> Rollouts::gathered(std::vector<Rollout> own) const {
  if (context_.group.ranks() == 1) return own;
  Json sent = Json::array();
  for (const auto& [problem, ids, logprobs, is_cut, rewards] : own) {
    Json given = Json::array();
    for (const std::optional<double>& reward : rewards)
      given.push_back(reward ? Json(*reward) : Json());
    sent.push_back(Json::array({problem, ids, logprobs, is_cut, given}));
  }
  std::vector<Rollout> all;
  for (const std::string& text : context_.group.share(sent.dump())) {
    for (const ParsedJson& each : ParsedJson::parse(text)) {
      Rollout& answer = all.emplace_back(Rollout{each[0], each[1], each[2], each[3]});
      for (const ParsedJson& reward : each[4])
        answer.rewards.push_back(reward.is_null() ? std::nullopt
                                                  : std::optional(reward.get<double>()));
    }
  }
  return all;
}

std::vector<Rollout> Rollouts::sample_validation(float temperature, const Judge* judge) const {
  const distributed::ProcessGroup& group = context_.group;
  const Span share = share_of(sets_.validation.size(), group.rank(), group.ranks());
  std::vector<Draw> draws;
  for (int64_t i = share.first; i < share.end(); ++i) draws.push_back({i, i});
  std::vector<Rollout> own;
  group.all_or_throw([&] { own = sample(sets_.validation, draws, temperature, judge); });
  return gathered(std::move(own));
}

Batch Rollouts::packed(const std::vector<Rollout>& answers,
                       const std::vector<double>& shares) const {
  const int64_t seq = context_.seq;
  Batch batch = Batch::of_planes(
      host_tensor(Batch::planes_shape(context_.rows(), seq, true, true), DType::kI32));
  const PairPlanes& pairs = batch.pairs;
  // Each position starts as padding, which is a sequence of its own.
  std::ranges::fill(elements<int32_t>(batch.targets), kNoTarget);
  for (int64_t i = 0; i < batch.tokens.size(); ++i)
    batch.sequence_starts.as<int32_t>()[i] = pairs.starts.as<int32_t>()[i] =
        static_cast<int32_t>(i % seq);
  const std::vector<int64_t> rows = filling_order(context_);
  int64_t used = 0;
  for (std::size_t i = 0; i < answers.size(); ++i) {
    if (shares[i] == 0) continue;
    const Rollout& answer = answers[i];
    const std::span<const int32_t> prompt = sets_.train.prompt_of(answer.problem);
    const int64_t asked = std::ssize(prompt);
    const int64_t length = asked + std::ssize(answer.ids) - 1;
    if (used % seq + length > seq) used = round_up(used, seq);
    const int64_t at = rows.at(used / seq) * seq + used % seq;
    pairs.shares.as<float>()[at] = static_cast<float>(shares[i]);
    for (int32_t t = 0; t < length; ++t) {
      batch.tokens.as<int32_t>()[at + t] = t < asked ? prompt[t] : answer.ids[t - asked];
      batch.positions.as<int32_t>()[at + t] = t;
      batch.sequence_starts.as<int32_t>()[at + t] = pairs.starts.as<int32_t>()[at + t] =
          static_cast<int32_t>(at % seq);
      if (t + 1 < asked) continue;
      batch.targets.as<int32_t>()[at + t] = answer.ids[t + 1 - asked];
      pairs.sides.as<float>()[at + t] = 1;
      pairs.references.as<float>()[at + t] = answer.logprobs[t + 1 - asked];
    }
    used += length;
  }
  return batch;
}

Metrics length_metrics(const std::vector<Rollout>& answers) {
  double tokens = 0;
  double cut = 0;
  double surprise = 0;
  for (const Rollout& answer : answers) {
    tokens += static_cast<double>(answer.ids.size());
    cut += answer.is_cut ? 1 : 0;
    surprise -= std::accumulate(answer.logprobs.begin(), answer.logprobs.end(), 0.0);
  }
  const auto count = static_cast<double>(answers.size());
  return {{"answer_tokens", tokens / count},
          {"truncated", cut / count},
          {"entropy", surprise / tokens}};
}

}  // namespace kiln
