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
    wanted = next(1, rows, DType::kI32);
    settings = next(rows, kSamplingFloats, DType::kF32);
    draws = next(rows, burst, DType::kF32);
    tables = next(all_rows, key.table_width, DType::kI32);
    all = flat.slice(0, used);
  }
  static int64_t size(const Key& key, int64_t burst) {
    return 3 * kMostPromptRows + key.rows * (4 + kSamplingFloats + burst) +
           (key.rows + key.prompt_rows) * key.table_width;
  }

  /// On the host. The table gets the pages for so many `steps` from the row's position.
  void set_row(int64_t index, const Row& row, int64_t steps) const {
    tokens.as<int32_t>()[index] = row.token;
    positions.as<int32_t>()[index] = static_cast<int32_t>(row.position);
    slots.as<int32_t>()[index] = row.slot;
    std::copy_n(row.pages.begin(), ceil_div(row.position + steps, kPageTokens),
                tables.as<int32_t>() + index * tables.cols());
  }

  Tensor tokens, positions, slots, wanted, settings, draws, tables, all;
};

StepRunner::StepRunner(Executor& executor, const Weights& weights, const StepSizes& sizes,
                       int64_t vocab)
    : executor_(executor),
      weights_(weights),
      sizes_(sizes),
      vocab_(vocab),
      cache_(executor, weights, sizes.pages + 1, kPageTokens, sizes.sequences + 1),
      inputs_(executor.allocate({Inputs::size(largest_key(), sizes.burst)}, DType::kI32)),
      history_(executor.allocate({sizes.sequences, sizes.burst}, DType::kI32)) {
  if (executor.dry()) {
    // Steps of other sizes place their tensors otherwise, and leave other gaps.
    std::ignore = executor.allocate({2 * most_scratch_bytes()}, DType::kU8);
    return;
  }
  staging_ = executor.backend().allocate_staging(inputs_.shape(), DType::kI32);
  executor.fill_bytes(history_, 0);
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
  // Few rows take other kernels than many, with scratch of their own.
  for (int64_t limit = 1; limit < 2 * sizes_.step_tokens; limit *= 2) {
    const int64_t rows = std::min(limit, sizes_.step_tokens);
    const Batch batch{.tokens = ids({rows, 1}),
                      .positions = ids({rows, 1}),
                      .page_tables = ids({rows, width}),
                      .state_slots = ids({rows, 1})};
    std::ignore = extend_sequences(dry, weights_, batch, cache_,
                                   ids({1, std::min(rows, sizes_.step_logits)}));
    if (limit < 2 * sizes_.sequences)
      decode_once(dry, key_for(std::min(rows, sizes_.sequences), sizes_.longest));
  }
  decode_once(dry, largest_key());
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
  for (const auto& [token, position, pages, slot] : rows) {
    slots.push_back(slot);
    tokens.push_back(token);
    positions.push_back(static_cast<int32_t>(position));
    tables.insert(tables.end(), pages.begin(), pages.begin() + position / kPageTokens + 1);
    tables.resize(tokens.size() * width);
  }
  const int64_t count = std::ssize(rows);
  const Batch batch{.tokens = upload_ids(executor_, tokens, {count, 1}),
                    .positions = upload_ids(executor_, positions, {count, 1}),
                    .page_tables = upload_ids(executor_, tables, {count, width}),
                    .state_slots = upload_ids(executor_, slots, {count, 1})};
  const Tensor logits = extend_sequences(
      executor_, weights_, batch, cache_,
      upload_ids(executor_, wanted, {1, std::max<int64_t>(std::ssize(wanted), 1)}));
  if (logits) return executor_.backend().download(logits).matrix();
  executor_.backend().synchronize();
  return {};
}

int64_t StepRunner::prefill_limit() const {
  // On the CPU, a sequence gets the same bits alone as in a batch, so it takes the same kernels.
  constexpr int64_t kMostTokens = 8192;
  return on_gpu() && sizes_.sequences == 1 && !weights_.config().is_recurrent()
             ? std::min(sizes_.longest, kMostTokens)
             : 0;
}

void StepRunner::prefill(std::span<const int32_t> tokens) {
  // Each new width may cost a plan of cuDNN's. Padding is harmless, since attention is causal.
  const int64_t width = std::min(round_up(std::ssize(tokens), 64), prefill_limit());
  kiln::prefill(executor_, weights_, upload_ids(executor_, tokens, {1, width}),
                cache_.as_one_row());
  executor_.backend().synchronize();
}

void StepRunner::decode_once(Executor& executor, const Key& key) const {
  const Inputs in(inputs_, key, sizes_.burst);
  const bool is_paged = decodes_with_pages(weights_.config(), sizes_.sequences);
  const Batch batch{.tokens = in.tokens,
                    .positions = in.positions,
                    .page_tables = is_paged ? in.tables : Tensor(),
                    .state_slots = in.slots};
  const Tensor logits =
      key.prompt_rows > 0
          ? extend_sequences(executor, weights_, batch, cache_, in.wanted)
          : kiln::decode(executor, weights_, batch, is_paged ? cache_ : cache_.as_one_row());
  executor.run(Sample{logits, in.settings, in.draws, in.positions.slice(0, key.rows),
                      in.tokens.slice(0, key.rows), history_.slice(0, key.rows), vocab_});
}

Replay StepRunner::step_for(const Key& key, const Tensor& staged) {
  Replay step = [this, key] { decode_once(executor_, key); };
  if (!on_gpu()) return step;
  if (const auto found = steps_.find(key); found != steps_.end()) return found->second;
  const auto start = std::chrono::steady_clock::now();
  Backend& backend = executor_.backend();
  // A trial loads the kernels and picks the matmuls. The real step overwrites what it leaves in
  // the pages. It would go on from a state, though, so the trial gets the spare one.
  backend.copy(staged, inputs_.slice(0, staged.size()));
  backend.fill_bytes(Inputs(inputs_, key, sizes_.burst).slots, kSpareSlot);
  backend.tune(step);
  backend.synchronize();
  if (sizes_.graph) step = backend.record(step);
  setup_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return steps_[key] = step;
}

std::vector<std::vector<int32_t>> StepRunner::decode(const std::vector<Decoded>& rows,
                                                     const std::vector<Row>& prompt_rows,
                                                     int64_t steps) {
  int64_t longest = 0;
  for (const Decoded& each : rows) longest = std::max(longest, each.row.position + steps);
  for (const Row& row : prompt_rows) longest = std::max(longest, row.position + 1);
  const Key key = key_for(std::ssize(rows), longest, std::ssize(prompt_rows));
  const Inputs in(staging_, key, sizes_.burst);
  const auto spare_page = static_cast<int32_t>(sizes_.pages);
  const Decoded filler{
      {0, 0, {&spare_page, 1}, kSpareSlot}, RowSampling::of({0}), std::vector<float>(steps)};
  const auto place = [&](int64_t index, int64_t position) {
    return index * sizes_.burst + position % sizes_.burst;
  };
  for (int64_t i = 0; i < key.rows; ++i) {
    const auto& [row, sampling, draws] = i < std::ssize(rows) ? rows[i] : filler;
    in.set_row(i, row, steps);
    in.wanted.as<int32_t>()[i] = static_cast<int32_t>(i);
    static_cast<RowSampling*>(in.settings.data())[i] = sampling;
    for (int64_t step = 0; step < steps; ++step)
      in.draws.as<float>()[place(i, row.position + step)] = draws[step];
  }
  for (int64_t i = 0; i < key.prompt_rows; ++i)
    in.set_row(key.rows + i, i < std::ssize(prompt_rows) ? prompt_rows[i] : filler.row, 1);
  const Replay first = step_for(key, in.all);
  const Replay later = step_for({key.rows, key.table_width, 0}, in.all);
  executor_.copy(in.all, inputs_.slice(0, in.all.size()));
  for (int64_t step = 0; step < steps; ++step) (step == 0 ? first : later)();
  const Tensor history = executor_.backend().download(history_.slice(0, key.rows));
  std::vector<std::vector<int32_t>> tokens(rows.size());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    for (int64_t step = 0; step < steps; ++step)
      tokens[i].push_back(history.as<int32_t>()[place(i, rows[i].row.position + step)]);
  }
  return tokens;
}

}  // namespace kiln
