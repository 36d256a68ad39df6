#include "infer/generate.h"

#include <algorithm>
#include <chrono>

#include "core/host_tensor.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// A step reads its tokens and positions from the device and leaves the next ones there, so a GPU
/// runs a burst of steps with no word from the host.
class Generator {
 public:
  Generator(Executor& executor, const Weights& weights, std::span<const int32_t> prompt,
            const GenerationSettings& settings)
      : executor_(executor),
        backend_(executor.backend()),
        weights_(weights),
        settings_(settings),
        rows_(settings.samples, {prompt.begin(), prompt.end()}),
        ended_(settings.samples),
        held_(std::min(std::ssize(prompt), settings.window)),
        capacity_(std::min(settings.window, held_ + settings.max_tokens - 1)),
        burst_(backend_.info().is_gpu && settings.cache ? 32 : 1),
        tokens_(executor.allocate({settings.samples, 1}, DType::kI32)),
        positions_(executor.allocate({settings.samples}, DType::kI32)),
        draws_(executor.allocate({settings.samples, burst_}, DType::kF32)),
        history_(executor.allocate(draws_.shape(), DType::kI32)) {
    if (settings.cache) cache_ = {executor, weights, settings.samples, capacity_};
  }

  void plan() {
    read_window(1);
    step();
    if (held_ + settings_.max_tokens - 1 == capacity_) return;
    held_ = half_window();
    read_window(settings_.samples);
  }

  Generation run(const TokenListener& listener) {
    const Replay replay = prepare_step();
    Generation result{std::vector<std::vector<int32_t>>(settings_.samples)};
    Clock::time_point start = Clock::now();
    read_window(1);
    result.prefill_seconds = seconds_since(start);
    start = Clock::now();
    for (int64_t made = 0;
         made < settings_.max_tokens && std::count(ended_.begin(), ended_.end(), false) > 0;) {
      if (held_ > capacity_) {
        held_ = half_window();
        read_window(settings_.samples);
      }
      const int64_t count = std::min({burst_, settings_.max_tokens - made, capacity_ + 1 - held_});
      run_burst(replay, made, count);
      for (int64_t sample = 0; sample < settings_.samples; ++sample)
        hand_over(sample, count, result, listener);
      made += count;
    }
    result.seconds = seconds_since(start);
    return result;
  }

 private:
  [[nodiscard]] int64_t half_window() const { return ceil_div(capacity_, 2); }
  [[nodiscard]] bool dry() const { return executor_.dry(); }

  /// The first `count` tokens of the window, for the first `rows` rows, on the device. Zeros pad
  /// them to `width`, which is harmless since attention is causal.
  [[nodiscard]] Tensor upload_window(int64_t rows, int64_t count, int64_t width) const {
    Tensor device = executor_.allocate({rows, width}, DType::kI32);
    if (dry()) return device;
    const Tensor host = host_tensor(device.shape(), DType::kI32);
    for (int64_t row = 0; row < rows; ++row)
      std::copy_n(rows_[row].end() - held_, count, host.as<int32_t>() + row * width);
    backend_.upload(host, device);
    return device;
  }

  /// The window's last token is left to the next step. `rows` is 1 while all rows are alike.
  void read_window(int64_t rows) {
    if (settings_.cache && held_ > 1) {
      // On a GPU, each new width costs a plan of cuDNN's.
      const int64_t width =
          std::min(capacity_, round_up(held_ - 1, backend_.info().is_gpu ? 64 : 1));
      prefill(executor_, weights_, upload_window(rows, held_ - 1, width), cache_);
    }
    if (dry()) return;
    const Tensor host = host_tensor(positions_.shape(), DType::kI32);
    std::transform(rows_.begin(), rows_.end(), host.as<int32_t>(),
                   [](const auto& row) { return row.back(); });
    backend_.upload(host, tokens_);
    std::fill_n(host.as<int32_t>(), host.size(), held_ - 1);
    backend_.upload(host, positions_);
  }

  [[nodiscard]] Tensor logits_without_cache() const {
    const Tensor hidden =
        hidden_states(executor_, weights_, {upload_window(settings_.samples, held_, capacity_)})
            .matrix();
    const Tensor last = executor_.allocate({settings_.samples, hidden.cols()}, hidden.dtype());
    for (int64_t row = 0; row < settings_.samples; ++row) {
      executor_.copy(hidden.slice(row * capacity_ + held_ - 1, 1), last.slice(row, 1));
    }
    return logits_of(executor_, weights_, last);
  }

  void step() const {
    const Tensor logits = settings_.cache ? decode(executor_, weights_, tokens_, positions_, cache_)
                                          : logits_without_cache();
    executor_.run(
        Sample{logits, draws_, positions_, tokens_, history_, settings_.vocab, settings_.sampling});
  }

  Replay prepare_step() {
    const auto eagerly = [this] { step(); };
    if (burst_ == 1) return eagerly;
    for (const Tensor& tensor : {tokens_, positions_, draws_, history_})
      backend_.fill_bytes(tensor, 0);
    backend_.synchronize();  // Decoding reads the weights early, so they must be in place.
    step();                  // Loads the kernels, outside the recording and the timing.
    return settings_.graph ? backend_.record(eagerly) : eagerly;
  }

  void run_burst(const Replay& replay, int64_t made, int64_t count) {
    const auto place = [&](int64_t sample, int64_t i) {
      return sample * burst_ + (held_ - 1 + i) % burst_;
    };
    const Tensor draws = host_tensor(draws_.shape());
    for (int64_t sample = 0; sample < settings_.samples; ++sample) {
      for (int64_t i = 0; i < count; ++i)
        draws.as<float>()[place(sample, i)] = settings_.draws(sample, made + i);
    }
    backend_.copy(draws, draws_);
    for (int64_t i = 0; i < count; ++i) replay();
    const Tensor history = backend_.download(history_);
    for (int64_t sample = 0; sample < settings_.samples; ++sample) {
      for (int64_t i = 0; i < count; ++i)
        rows_[sample].push_back(history.as<int32_t>()[place(sample, i)]);
    }
    held_ += count;
  }

  void hand_over(int64_t sample, int64_t count, Generation& result, const TokenListener& listener) {
    if (ended_[sample]) return;
    std::span<const int32_t> fresh = std::span(rows_[sample]).last(count);
    if (const auto stop = std::ranges::find_first_of(fresh, settings_.stop); stop != fresh.end()) {
      fresh = {fresh.begin(), stop + 1};
      ended_[sample] = true;
    }
    result.samples[sample].insert(result.samples[sample].end(), fresh.begin(), fresh.end());
    if (listener) listener(sample, fresh);
  }

  Executor& executor_;
  Backend& backend_;
  const Weights& weights_;
  const GenerationSettings& settings_;
  std::vector<std::vector<int32_t>> rows_;  ///< The prompt and all that followed.
  std::vector<bool> ended_;
  int64_t held_;  ///< How many of a row's last tokens are in the window.
  int64_t capacity_;
  int64_t burst_;
  Tensor tokens_, positions_, draws_, history_;
  KvCache cache_;
};

}  // namespace

Draws seeded_draws(uint64_t seed) {
  return [seed](int64_t sample, int64_t index) {
    return Random(seed, Purpose::kSampling, 0, sample).uniform_float(index);
  };
}

double Generation::tokens_per_second() const {
  std::size_t tokens = 0;
  for (const std::vector<int32_t>& sample : samples) tokens += sample.size();
  return static_cast<double>(tokens) / seconds;
}

Generation generate(Executor& executor, const Weights& weights, std::span<const int32_t> prompt,
                    const GenerationSettings& settings, const TokenListener& listener) {
  Generator generator(executor, weights, prompt, settings);
  if (!executor.dry()) return generator.run(listener);
  generator.plan();
  return {};
}

}  // namespace kiln
