#include "train/loop/train_loop.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/check.h"
#include "distributed/heartbeat.h"
#include "system/log.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkippedInARow = 5;

/// Reasons to pause training that arise on one rank, and that all ranks must act on together.
struct ControlFlags {
  int signal = 0;
  bool is_time_to_save = false;
  bool write_has_ended = false;  ///< A checkpoint's background write has ended, perhaps in failure.
  bool read_failed = false;      ///< The next step's rows could not be read.

  [[nodiscard]] bool wants_pause() const {
    return signal != 0 || is_time_to_save || write_has_ended;
  }
};

/// Each decision here follows from the steps' results or from `sync_flags`. Those are the same on
/// all ranks, so all ranks take the same path.
class TrainLoop {
 public:
  TrainLoop(Engine& engine, BatchSource& batches, TrainCallbacks& callbacks, const LoopConfig& loop,
            const distributed::ProcessGroup& group, const StopCheck& should_stop)
      : engine_(engine),
        batches_(batches),
        callbacks_(callbacks),
        loop_(loop),
        group_(group),
        should_stop_(should_stop),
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
  [[nodiscard]] bool is_finished() const {
    return step() >= loop_.schedule.steps || callbacks_.has_ended_early();
  }
  [[nodiscard]] bool is_due(int64_t every) const {
    return every > 0 && step() > 0 && step() % every == 0;
  }
  [[nodiscard]] bool is_time_to_save() const {
    return loop_.save_seconds > 0 && step() > considered_step_ &&
           Clock::now() - saved_at_ > std::chrono::duration<double>(loop_.save_seconds);
  }

  /// Only rank 0 writes checkpoints, so only its clock counts.
  ControlFlags own_flags() {
    if (signal_ == 0 && should_stop_) signal_ = should_stop_();
    return {signal_, group_.is_root() && is_time_to_save(), saver_.has_ended()};
  }

  /// Combines the flags of all ranks, in one round trip between their hosts.
  [[nodiscard]] ControlFlags sync_flags(const ControlFlags& own) const {
    ControlFlags all;
    for (const ControlFlags& flags : group_.gather(own)) {
      all.signal = std::max(all.signal, flags.signal);
      all.is_time_to_save |= flags.is_time_to_save;
      all.write_has_ended |= flags.write_has_ended;
      all.read_failed |= flags.read_failed;
    }
    return all;
  }
  ControlFlags sync_flags() { return sync_flags(own_flags()); }

  /// Returns the next step's rows, or nothing if some rank wants a pause. If any rank fails to read
  /// its rows, all throw. Each rank reads first, so that one round trip answers both questions.
  std::optional<Batch> next_rows() {
    ControlFlags own = own_flags();
    Batch rows;
    std::exception_ptr failure;
    try {
      if (!own.wants_pause()) rows = batches_.batch(step());
    } catch (const std::exception&) {
      failure = std::current_exception();
      own.read_failed = true;
    }
    const ControlFlags all = sync_flags(own);
    if (!all.wants_pause() && !all.read_failed) return batches_.joined(rows);
    if (!own.wants_pause()) batches_.take_back();
    // A pause comes first. If the loop goes on after it, the read is tried again.
    if (!all.wants_pause()) {
      group_.all_or_throw([&] {
        if (failure) std::rethrow_exception(failure);
      });
    }
    return std::nullopt;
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
    const ControlFlags flags = sync_flags();
    if (flags.write_has_ended) finish_writing();
    const std::vector<int64_t>& intervals = loop_.save_every;
    const bool due =
        step() == pause && std::any_of(intervals.begin(), intervals.end(),
                                       [this](int64_t every) { return is_due(every); });
    const bool saves = due || flags.is_time_to_save;
    // If the last steps were not finite, validation must first show that the model is worth saving.
    const bool is_in_doubt = is_finished() && skipped_in_a_row_ > 0;
    if (!is_in_doubt && (saves || (is_finished() && loop_.save_at_end))) save(!is_finished());
    if (step() == pause) run_tasks();
    if (is_finished() && (saves || loop_.save_at_end)) save(false);
  }

  /// Trains until step `pause`, or until some rank wants a pause. If bad data ended it instead,
  /// this returns the error.
  std::exception_ptr take_steps(int64_t pause) {
    std::optional<distributed::Stepping> stepping;
    if (is_warm_) stepping.emplace();
    Batch rows;
    std::exception_ptr bad_data;
    const auto stop_or_read = [&] {
      try {
        const std::optional<Batch> next = next_rows();
        if (next) rows = *next;
        return !next;
      } catch (const InputError&) {
        bad_data = std::current_exception();
        return true;
      }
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
    throw Diverged(fmt::format("{} steps in a row were not finite", skipped_in_a_row_));
  }

  /// Returns whether this step has a checkpoint, or will have.
  bool save(bool in_background) {
    const SnapshotWriter write = callbacks_.writer();
    // If every step since the last checkpoint was skipped as not finite, a new one has learned
    // nothing, and could push an older one out of those that are kept.
    const bool worth_it = write && step() > saved_step_ &&
                          (step() - skipped_in_a_row_ > saved_step_ || !in_background);
    if (worth_it) take_checkpoint(write, in_background);
    if (!in_background) finish_writing();
    considered_step_ = step();
    saved_at_ = Clock::now();
    return write && step() > 0 && saved_step_ == step();
  }

  void take_checkpoint(const SnapshotWriter& write, bool in_background) {
    use_on_root(engine_.snapshot(), group_,
                [&](const Snapshot& snapshot) { saver_.save(snapshot, write, in_background); });
    saved_step_ = step();
  }

  void finish_writing() {
    group_.all_or_throw([this] { saver_.finish(); });
  }

  void run_tasks() {
    for (const PeriodicTask& task : loop_.tasks) {
      const bool due = is_finished() || is_due(task.every) ||
                       (step() == 0 && task.before_first_step) ||
                       (step() == first_step_ && task.on_resuming);
      if (!due || sync_flags().signal != 0) continue;
      try {
        task.run(step());
      } catch (const Diverged&) {
        callbacks_.flush_metrics();
        finish_writing();
        throw;
      } catch (const std::exception& error) {
        log_line(fmt::format("kiln: warning: {} failed at step {}: {}", task.name, step(),
                             error.what()));
      }
    }
    callbacks_.flush_metrics();
  }

  Engine& engine_;
  BatchSource& batches_;
  TrainCallbacks& callbacks_;
  const LoopConfig& loop_;
  const distributed::ProcessGroup& group_;
  const StopCheck& should_stop_;
  int signal_ = 0;  ///< The first request to stop that this rank got.
  Saver saver_;
  int64_t saved_step_;
  int64_t first_step_ = saved_step_;
  int64_t considered_step_ = saved_step_;  ///< The last step at which a checkpoint was due.
  Clock::time_point saved_at_ = Clock::now();
  int skipped_in_a_row_ = 0;
  /// The first step also tunes the matmuls and records the graph, so it may take much longer before
  /// it counts as a hang.
  bool is_warm_ = false;
};

}  // namespace

void require_finite_validation(double loss, int64_t step) {
  if (!std::isfinite(loss))
    throw Diverged(fmt::format("the validation loss after step {} is not finite", step));
}

void train_loop(Engine& engine, BatchSource& batches, TrainCallbacks& callbacks,
                const LoopConfig& loop, const distributed::ProcessGroup& group,
                const StopCheck& should_stop) {
  TrainLoop(engine, batches, callbacks, loop, group, should_stop).run();
}

}  // namespace kiln
