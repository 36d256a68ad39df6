#include "infer/step_runner.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "core/host_tensor.h"
#include "model/transformer.h"

namespace kiln {
namespace {

/// Rounds up to a size that has a graph: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
int64_t graph_bucket(int64_t count) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
  return count <= power / 4 * 3 ? power / 4 * 3 : power;
}

}  // namespace

Tensor upload_ids(Executor& executor, std::span<const int32_t> ids, const Shape& shape) {
  if (ids.empty()) return {};
  Tensor device = executor.allocate(shape, DType::kI32);
  const Tensor host = host_tensor(shape, DType::kI32);
  std::ranges::copy(ids, host.as<int32_t>());
  executor.upload(host, device);
  return device;
}

/// What a decoding step reads, as views of one int32 tensor, which a single copy can move. The rows
/// of prompts come after those that decode, which lie in the same place with or without them.
struct StepRunner::Inputs {
  Inputs(const Tensor& flat, const Key& key, int64_t burst) {
    const int64_t rows = key.rows;
    const int64_t all_rows = rows + key.prompt_rows;
    int64_t used = 0;
    const auto next = [&](int64_t count, int64_t cols, DType dtype) {
      return flat.view(4 * std::exchange(used, used + count * cols), {count, cols}, dtype);
    };
    tokens = next(rows + kMostPromptRows, 1, DType::kI32).slice(0, all_rows);
    positions = next(rows + kMostPromptRows, 1, DType::kI32).slice(0, all_rows);
    slots = next(rows + kMostPromptRows, 1, DType::kI32).slice(0, all_rows);
    adapters = next(rows + kMostPromptRows, 1, DType::kI32).slice(0, all_rows);
    wanted = next(1, rows, DType::kI32);
    rules_slots = next(rows, 1, DType::kI32);
    logprobs = next(rows, 1, DType::kI32);
    penalties = next(rows, kPenaltyFloats, DType::kF32);
    settings = next(rows, kSamplingFloats, DType::kF32);
    draws = next(rows, burst, DType::kF32);
    tables = next(all_rows, key.table_width, DType::kI32);
    all = flat.slice(0, used);
  }
  static int64_t size(const Key& key, int64_t burst) {
    return 4 * kMostPromptRows + key.rows * (7 + kPenaltyFloats + kSamplingFloats + burst) +
           (key.rows + key.prompt_rows) * key.table_width;
  }

  /// On the host. The table gets the pages for so many `steps` from the row's position.
  void set_row(int64_t index, const Row& row, int64_t steps) const {
    tokens.as<int32_t>()[index] = row.token;
    positions.as<int32_t>()[index] = static_cast<int32_t>(row.position);
    slots.as<int32_t>()[index] = row.slot;
    adapters.as<int32_t>()[index] = row.adapter;
    std::copy_n(row.pages.begin(), ceil_div(row.position + steps, kPageTokens),
                tables.as<int32_t>() + index * tables.cols());
  }

  Tensor tokens, positions, slots, adapters, wanted, rules_slots, logprobs, penalties, settings,
      draws, tables, all;
};

StepRunner::StepRunner(Executor& executor, const Weights& weights, const StepSizes& sizes,
                       int64_t vocab, std::shared_ptr<Recordings> kept)
    : executor_(executor),
      weights_(weights),
      sizes_(sizes),
      vocab_(vocab),
      cache_(executor, weights, sizes.pages + 1, kPageTokens, sizes.sequences + 1 + sizes.snapshots,
             sizes.fp8_cache),
      rules_(executor, sizes.sequences, vocab),
      inputs_(executor.allocate({Inputs::size(largest_key(), sizes.burst)}, DType::kI32)),
      history_(executor.allocate({sizes.sequences, sizes.burst}, DType::kI32)),
      logprobs_(executor.allocate({sizes.sequences, sizes.burst, 1 + kMostLogprobs}, DType::kF32)),
      scored_ids_(executor.allocate(logprobs_.shape(), DType::kI32)),
      // Without graphs, a step refers to its runner.
      recordings_(kept && sizes.graph ? std::move(kept) : std::make_shared<Recordings>()) {
  if (recordings_->place != scored_ids_.data()) *recordings_ = {scored_ids_.data()};
  if (executor.dry()) {
    // Steps of other sizes place their tensors otherwise, and leave other gaps.
    std::ignore = executor.allocate({2 * most_scratch_bytes()}, DType::kU8);
    return;
  }
  staging_ = executor.backend().allocate_staging(inputs_.shape(), DType::kI32);
  for (const Tensor& ring : {history_, logprobs_, scored_ids_}) executor.fill_bytes(ring, 0);
  executor.backend().synchronize();  // Decoding reads the weights early, so they must be in place.
}

StepRunner::Key StepRunner::key_for(int64_t rows, int64_t tokens, int64_t prompt_rows) const {
  if (!on_gpu()) return {rows, ceil_div(tokens, kPageTokens), prompt_rows};
  // Each size needs a graph of its own, so there are few. Attention is quicker for short tables.
  constexpr int64_t kShort = 512;
  return {
      std::min(graph_bucket(rows), sizes_.sequences),
      ceil_div(tokens <= kShort ? std::min(kShort, sizes_.longest) : sizes_.longest, kPageTokens),
      round_up(prompt_rows, prompt_rows <= 64 ? 32 : 64)};
}

StepRunner::Key StepRunner::largest_key() const {
  // A sequence that is alone has no other's step to join.
  return key_for(sizes_.sequences, sizes_.longest, sizes_.sequences > 1 ? kMostPromptRows : 0);
}

int64_t StepRunner::most_scratch_bytes() const {
  Arena arena;
  Executor dry(executor_.backend(), arena, {.kernels = executor_.options().kernels, .dry = true});
  const auto ids = [&](const Shape& shape) { return dry.allocate(shape, DType::kI32); };
  const int64_t width = ceil_div(sizes_.longest, kPageTokens);
  const auto decode_with = [&](Key key, bool has_adapters) {
    key.has_rules = key.has_scores = true;
    key.has_adapters = has_adapters;
    decode_once(dry, key);
  };
  // Few rows take other kernels than many, and so do rows with adapters, each with their own
  // scratch.
  for (const bool has_adapters : {false, true}) {
    if (has_adapters && weights_.buffers.bank.size == 0) break;
    for (int64_t limit = 1; limit < 2 * sizes_.step_tokens; limit *= 2) {
      const int64_t rows = std::min(limit, sizes_.step_tokens);
      const int64_t wanted = std::min(rows, sizes_.step_logits);
      const Batch batch{.tokens = ids({rows, 1}),
                        .positions = ids({rows, 1}),
                        .page_tables = ids({rows, width}),
                        .state_slots = ids({rows, 1}),
                        .adapters = has_adapters ? ids({rows, 1}) : Tensor()};
      std::ignore = extend_sequences(dry, weights_, batch, cache_,
                                     {ids({1, wanted}), has_adapters ? ids({wanted}) : Tensor()});
      if (limit < 2 * sizes_.sequences)
        decode_with(key_for(std::min(rows, sizes_.sequences), sizes_.longest), has_adapters);
    }
    decode_with(largest_key(), has_adapters);
  }
  if (prefill_limit() > 0)
    kiln::prefill(dry, weights_, ids({1, prefill_limit()}), cache_.as_one_row());
  return arena.peak_bytes();
}

Tensor StepRunner::read(const std::vector<Row>& rows, const std::vector<int32_t>& wanted) {
  int64_t width = 0;
  for (const Row& row : rows) width = std::max(width, row.position / kPageTokens + 1);
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> tables;
  std::vector<int32_t> slots;
  std::vector<int32_t> adapters;
  for (const auto& [token, position, pages, slot, adapter] : rows) {
    adapters.push_back(adapter);
    slots.push_back(slot);
    tokens.push_back(token);
    positions.push_back(static_cast<int32_t>(position));
    tables.insert(tables.end(), pages.begin(), pages.begin() + position / kPageTokens + 1);
    tables.resize(tokens.size() * width);
  }
  if (std::ranges::none_of(adapters, std::identity())) adapters.clear();
  std::vector<int32_t> wanted_adapters;
  for (const int32_t row : wanted) {
    if (!adapters.empty()) wanted_adapters.push_back(adapters[row]);
  }
  const Shape of_wanted{1, std::max<int64_t>(std::ssize(wanted), 1)};
  const int64_t count = std::ssize(rows);
  const Batch batch{.tokens = upload_ids(executor_, tokens, {count, 1}),
                    .positions = upload_ids(executor_, positions, {count, 1}),
                    .page_tables = upload_ids(executor_, tables, {count, width}),
                    .state_slots = upload_ids(executor_, slots, {count, 1}),
                    .adapters = upload_ids(executor_, adapters, {count, 1})};
  Tensor logits;
  executor_.backend().run_untuned([&] {
    logits = extend_sequences(executor_, weights_, batch, cache_,
                              {upload_ids(executor_, wanted, of_wanted),
                               upload_ids(executor_, wanted_adapters, of_wanted)});
  });
  if (logits) return executor_.backend().download(logits).matrix();
  executor_.backend().synchronize();
  return {};
}

int64_t StepRunner::prefill_limit() const {
  // On the CPU, a sequence gets the same bits alone as in a batch, so it takes the same kernels.
  constexpr int64_t kMostTokens = 8192;
  return on_gpu() && sizes_.sequences == 1 && !weights_.config().is_recurrent() &&
                 weights_.buffers.bank.size == 0 && !sizes_.fp8_cache
             ? std::min(sizes_.longest, kMostTokens)
             : 0;
}

void StepRunner::prefill(std::span<const int32_t> tokens) {
  // Each new width may cost a plan of cuDNN's. Padding is harmless, since attention is causal.
  const int64_t width = std::min(round_up(std::ssize(tokens), 64), prefill_limit());
  executor_.backend().run_untuned([&] {
    kiln::prefill(executor_, weights_, upload_ids(executor_, tokens, {1, width}),
                  cache_.as_one_row());
  });
  executor_.backend().synchronize();
}

void StepRunner::decode_once(Executor& executor, const Key& key) const {
  const Inputs in(inputs_, key, sizes_.burst);
  const bool is_paged = key.has_adapters || sizes_.fp8_cache ||
                        decodes_with_pages(weights_.config(), sizes_.sequences);
  const Batch batch{.tokens = in.tokens,
                    .positions = in.positions,
                    .page_tables = is_paged ? in.tables : Tensor(),
                    .state_slots = in.slots,
                    .adapters = key.has_adapters ? in.adapters : Tensor()};
  const auto decoded = [&](const Tensor& of_rows) {
    return of_rows ? of_rows.slice(0, key.rows) : Tensor();
  };
  const Tensor logits = key.prompt_rows > 0 ? extend_sequences(executor, weights_, batch, cache_,
                                                               {in.wanted, decoded(batch.adapters)})
                                            : kiln::decode(executor, weights_, batch,
                                                           is_paged ? cache_ : cache_.as_one_row());
  const Tensor tokens = decoded(in.tokens);
  const Tensor positions = decoded(in.positions);
  executor.run(Sample{key.has_rules
                          ? rules_.adjusted(executor, logits, tokens, in.rules_slots, in.penalties)
                          : logits,
                      in.settings, in.draws, positions, tokens, decoded(history_), vocab_});
  if (key.has_scores)
    executor.run(ScoreTokens{logits, tokens, positions, in.logprobs, decoded(logprobs_),
                             decoded(scored_ids_), weights_.config().vocab});
}

Replay StepRunner::step_for(const Key& key, const Tensor& staged) {
  Replay step = [this, key] { decode_once(executor_, key); };
  if (!on_gpu()) return step;
  std::map<Key, Replay>& steps = recordings_->steps;
  if (const auto found = steps.find(key); found != steps.end()) return found->second;
  const auto start = std::chrono::steady_clock::now();
  Backend& backend = executor_.backend();
  // A trial loads the kernels and picks the matmuls. The real step overwrites what it leaves in
  // the pages. It would go on from a state and from the tallies, though, so the trial gets the
  // spare state and no rules.
  backend.copy(staged, inputs_.slice(0, staged.size()));
  const Inputs in(inputs_, key, sizes_.burst);
  backend.fill_bytes(in.slots, kSpareSlot);
  backend.fill_bytes(in.rules_slots, 0xff);
  backend.tune(step);
  backend.synchronize();
  if (sizes_.graph && !weights_.buffers.store) step = backend.record(step);
  setup_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return steps[key] = step;
}

void StepRunner::stage(const Key& key, const std::vector<Decoded>& rows,
                       const std::vector<Row>& prompt_rows, int64_t steps) const {
  const Inputs in(staging_, key, sizes_.burst);
  const auto spare_page = static_cast<int32_t>(sizes_.pages);
  const Decoded filler{
      {0, 0, {&spare_page, 1}, kSpareSlot}, RowSampling::of({0}), std::vector<float>(steps)};
  for (int64_t i = 0; i < key.rows; ++i) {
    const Decoded& own = i < std::ssize(rows) ? rows[i] : filler;
    in.set_row(i, own.row, steps);
    in.wanted.as<int32_t>()[i] = static_cast<int32_t>(i);
    in.rules_slots.as<int32_t>()[i] = own.rules_slot;
    in.logprobs.as<int32_t>()[i] = static_cast<int32_t>(own.logprobs.value_or(-1));
    static_cast<Penalties*>(in.penalties.data())[i] = own.penalties;
    static_cast<RowSampling*>(in.settings.data())[i] = own.sampling;
    for (int64_t step = 0; step < steps; ++step)
      in.draws.as<float>()[place_in_ring(i, own.row.position + step)] = own.draws[step];
  }
  for (int64_t i = 0; i < key.prompt_rows; ++i)
    in.set_row(key.rows + i, i < std::ssize(prompt_rows) ? prompt_rows[i] : filler.row, 1);
}

std::vector<std::vector<ScoredToken>> StepRunner::decode(const std::vector<Decoded>& rows,
                                                         const std::vector<Row>& prompt_rows,
                                                         int64_t steps) {
  int64_t longest = 0;
  for (const Decoded& each : rows) longest = std::max(longest, each.row.position + steps);
  for (const Row& row : prompt_rows) longest = std::max(longest, row.position + 1);
  const bool scores =
      std::ranges::any_of(rows, [](const Decoded& each) { return each.logprobs.has_value(); });
  Key later = key_for(std::ssize(rows), longest);
  later.has_rules =
      std::ranges::any_of(rows, [](const Decoded& each) { return each.rules_slot >= 0; });
  later.has_scores = scores;
  later.has_adapters = std::ranges::any_of(rows, &Row::adapter, &Decoded::row);
  Key first = later;
  first.prompt_rows = key_for(std::ssize(rows), longest, std::ssize(prompt_rows)).prompt_rows;
  first.has_adapters = later.has_adapters || std::ranges::any_of(prompt_rows, &Row::adapter);

  stage(first, rows, prompt_rows, steps);
  const Tensor staged = Inputs(staging_, first, sizes_.burst).all;
  const std::array replays{step_for(first, staged), step_for(later, staged)};
  executor_.copy(staged, inputs_.slice(0, staged.size()));
  rules_.send_masks();
  for (int64_t step = 0; step < steps; ++step) replays.at(step == 0 ? 0 : 1)();

  Backend& backend = executor_.backend();
  const Tensor history = backend.download(history_.slice(0, first.rows));
  const Tensor logprobs = scores ? backend.download(logprobs_.slice(0, first.rows)) : Tensor();
  const Tensor ids = scores ? backend.download(scored_ids_.slice(0, first.rows)) : Tensor();
  std::vector<std::vector<ScoredToken>> tokens(rows.size());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const int64_t listed = 1 + std::min(rows[i].logprobs.value_or(0), weights_.config().vocab);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t place = place_in_ring(i, rows[i].row.position + step);
      const int32_t id = history.as<int32_t>()[place];
      tokens[i].push_back(
          rows[i].logprobs && id != kNotFiniteToken
              ? ScoredToken::of(elements<int32_t>(ids).subspan(place * ids.cols(), listed),
                                logprobs.as<float>() + place * ids.cols())
              : ScoredToken{id});
    }
  }
  return tokens;
}

}  // namespace kiln
