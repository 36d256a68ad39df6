#include "train/train_loop.h"

#include <algorithm>
#include <chrono>

#include "core/check.h"
#include "distributed/heartbeat.h"
#include "system/log.h"
#include "train/stop_signals.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkippedInARow = 5;

/// What may pause the steps, which only some ranks know of.
struct ControlFlags {
  int signal = 0;
  bool is_time_to_save = false;
  bool write_has_ended = false;

  explicit operator bool() const { return signal != 0 || is_time_to_save || write_has_ended; }
};

/// Each decision here follows from the steps' results or from `confer`, so all ranks take the same.
class Runner {
 public:
  Runner(Engine& engine, TrainCallbacks& callbacks, const LoopConfig& loop,
         const distributed::ProcessGroup& group)
      : engine_(engine),
        callbacks_(callbacks),
        loop_(loop),
        group_(group),
        saved_step_(engine.steps_done()) {}

  void run() {
    // A run of no steps still leaves its starting weights.
    if (loop_.schedule.steps == 0 && step() == 0 && loop_.save_at_end) {
      if (const SnapshotWriter write = callbacks_.writer()) take_checkpoint(write, false);
    }
    run_tasks();
    while (!is_finished() && sync_flags().signal == 0) run_to(next_pause());
    if (is_finished()) {
      finish_writing();
      return;
    }
    const bool saved = save(false);
    const int signal = sync_flags().signal;
    throw Interrupted(signal, fmt::format("stopped by signal {} after step {}{}", signal, step(),
                                          saved ? ", which is saved" : ""));
  }

 private:
  [[nodiscard]] int64_t step() const { return engine_.steps_done(); }
  [[nodiscard]] bool is_finished() const { return step() >= loop_.schedule.steps; }
  [[nodiscard]] bool is_due(int64_t every) const {
    return every > 0 && step() > 0 && step() % every == 0;
  }
  [[nodiscard]] bool is_time_to_save() const {
    return loop_.save_seconds > 0 && step() > considered_step_ &&
           Clock::now() - saved_at_ > std::chrono::duration<double>(loop_.save_seconds);
  }

  /// Any rank's signal counts, but only rank 0's clock.
  [[nodiscard]] ControlFlags sync_flags() const {
    const std::vector<ControlFlags> all =
        group_.gather(ControlFlags{StopSignals::received(), is_time_to_save(), saver_.has_ended()});
    ControlFlags agreed = all[0];
    for (const ControlFlags& news : all) agreed.signal = std::max(agreed.signal, news.signal);
    return agreed;
  }

  [[nodiscard]] int64_t next_pause() const {
    std::vector<int64_t> intervals = loop_.save_every;
    for (const PeriodicTask& task : loop_.tasks) intervals.push_back(task.every);
    int64_t pause = loop_.schedule.steps;
    for (const int64_t every : intervals) {
      if (every > 0) pause = std::min(pause, (step() / every + 1) * every);
    }
    return pause;
  }

  void run_to(int64_t pause) {
    if (const std::exception_ptr bad_data = take_steps(pause)) {
      // Bad data can show up hours into a run. What was learned until then is still good.
      save(false);
      std::rethrow_exception(bad_data);
    }
    const ControlFlags news = sync_flags();
    if (news.write_has_ended) finish_writing();
    const std::vector<int64_t>& intervals = loop_.save_every;
    const bool due =
        step() == pause && std::any_of(intervals.begin(), intervals.end(),
                                       [this](int64_t every) { return is_due(every); });
    if (due || news.is_time_to_save || (is_finished() && loop_.save_at_end)) save(!is_finished());
    if (step() == pause) run_tasks();
  }

  /// Until `pause` or until there is news. Returns the error if a step's rows could not be read.
  std::exception_ptr take_steps(int64_t pause) {
    std::optional<distributed::Stepping> stepping;
    if (is_warm_) stepping.emplace();
    Tensor rows;
    std::exception_ptr bad_data;
    const auto stop_or_read = [&] {
      if (sync_flags()) return true;
      try {
        rows = callbacks_.rows(step());
      } catch (const InputError&) {
        bad_data = std::current_exception();
      }
      return bad_data != nullptr;
    };
    const auto report = [&](const StepResult& result) {
      if (!std::exchange(is_warm_, true)) stepping.emplace();
      callbacks_.report(result);
      if (result.step < pause) callbacks_.flush_metrics();
      count_skip(result);
    };
    engine_.run(pause, [&](int64_t) { return rows; }, loop_.schedule, report, stop_or_read);
    return bad_data;
  }

  void count_skip(const StepResult& result) {
    skipped_in_a_row_ = result.skip == Skip::kNotFinite ? skipped_in_a_row_ + 1 : 0;
    if (skipped_in_a_row_ == 0) return;
    log_line(
        fmt::format("kiln: step {} was skipped: its loss is {:.4g} and its gradient's norm {:.4g}",
                    result.step, result.loss, result.grad_norm));
    if (skipped_in_a_row_ < kMostSkippedInARow) return;
    callbacks_.flush_metrics();
    finish_writing();
    fail("training diverged: {} steps in a row were not finite; try a lower learning rate",
         skipped_in_a_row_);
  }

  /// Returns whether this step has a checkpoint, or will have.
  bool save(bool in_background) {
    const SnapshotWriter write = callbacks_.writer();
    // A checkpoint of nothing but steps that were not finite could only push out a better one.
    const bool worth_it = write && step() > saved_step_ &&
                          (step() - skipped_in_a_row_ > saved_step_ || !in_background);
    if (worth_it) take_checkpoint(write, in_background);
    if (!in_background) finish_writing();
    considered_step_ = step();
    saved_at_ = Clock::now();
    return write && step() > 0 && saved_step_ == step();
  }

  void take_checkpoint(const SnapshotWriter& write, bool in_background) {
    const Snapshot snapshot = engine_.snapshot();
    group_.all_or_throw([&] {
      if (group_.is_root()) saver_.save(snapshot, write, in_background);
    });
    saved_step_ = step();
  }

  void finish_writing() {
    group_.all_or_throw([this] { saver_.finish(); });
  }

  void run_tasks() {
    for (const PeriodicTask& task : loop_.tasks) {
      const bool due =
          is_finished() || is_due(task.every) || (step() == 0 && task.before_first_step);
      if (!due || sync_flags().signal != 0) continue;
      try {
        task.run(step());
      } catch (const std::exception& error) {
        log_line(fmt::format("kiln: warning: {} failed at step {}: {}", task.name, step(),
                             error.what()));
      }
    }
    callbacks_.flush_metrics();
  }

  StopSignals signals_;
  Engine& engine_;
  TrainCallbacks& callbacks_;
  const LoopConfig& loop_;
  const distributed::ProcessGroup& group_;
  Saver saver_;
  int64_t saved_step_;
  int64_t considered_step_ = saved_step_;  ///< The last that a checkpoint was due at.
  Clock::time_point saved_at_ = Clock::now();
  int skipped_in_a_row_ = 0;
  bool is_warm_ = false;  ///< The first step also tunes the matmuls and records the graph.
};

}  // namespace

void train_loop(Engine& engine, TrainCallbacks& callbacks, const LoopConfig& loop,
                const distributed::ProcessGroup& group) {
  Runner(engine, callbacks, loop, group).run();
}

}  // namespace kiln
