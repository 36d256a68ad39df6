#include "train/course.h"

#include <algorithm>
#include <chrono>

#include "core/check.h"
#include "core/log.h"
#include "train/stop_signals.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkippedInARow = 5;

class Runner {
 public:
  Runner(Engine& engine, Course& course, const Timetable& timetable)
      : engine_(engine), course_(course), timetable_(timetable), saved_step_(engine.steps_done()) {}

  void run() {
    try {
      if (timetable_.schedule.steps == 0 && step() == 0 && timetable_.save_at_end) {
        saved_step_ = -1;  // A run of no steps still leaves its starting weights.
        save(false);
      }
      do_chores();
      while (!is_finished() && StopSignals::received() == 0) run_to(next_pause());
    } catch (const InputError&) {
      // Bad data can show up hours into a run. What was learned until then is still good.
      save(false);
      throw;
    }
    if (is_finished()) {
      saver_.finish();
      return;
    }
    const bool saved = save(false);
    throw Interrupted(StopSignals::received(),
                      fmt::format("stopped by signal {} after step {}{}", StopSignals::received(),
                                  step(), saved ? ", which is saved" : ""));
  }

 private:
  [[nodiscard]] int64_t step() const { return engine_.steps_done(); }
  [[nodiscard]] bool is_finished() const { return step() >= timetable_.schedule.steps; }
  [[nodiscard]] bool is_due(int64_t every) const {
    return every > 0 && step() > 0 && step() % every == 0;
  }
  [[nodiscard]] bool is_time_to_save() const {
    return timetable_.save_seconds > 0 && step() > considered_step_ &&
           Clock::now() - saved_at_ > std::chrono::duration<double>(timetable_.save_seconds);
  }

  [[nodiscard]] int64_t next_pause() const {
    std::vector<int64_t> intervals = timetable_.save_every;
    for (const Chore& chore : timetable_.chores) intervals.push_back(chore.every);
    int64_t pause = timetable_.schedule.steps;
    for (const int64_t every : intervals) {
      if (every > 0) pause = std::min(pause, (step() / every + 1) * every);
    }
    return pause;
  }

  void run_to(int64_t pause) {
    const auto report = [&](const StepResult& result) {
      course_.report(result);
      if (result.step < pause) course_.settle();
      count_skip(result);
    };
    engine_.run(
        pause, [this](int64_t step) { return course_.rows(step); }, timetable_.schedule, report,
        [this] { return StopSignals::received() != 0 || is_time_to_save() || saver_.has_ended(); });
    if (saver_.has_ended()) saver_.finish();
    const std::vector<int64_t>& intervals = timetable_.save_every;
    const bool due =
        step() == pause && std::any_of(intervals.begin(), intervals.end(),
                                       [this](int64_t every) { return is_due(every); });
    if (due || is_time_to_save() || (is_finished() && timetable_.save_at_end)) save(!is_finished());
    if (step() == pause) do_chores();
  }

  void count_skip(const StepResult& result) {
    skipped_in_a_row_ = result.skip == Skip::kNotFinite ? skipped_in_a_row_ + 1 : 0;
    if (skipped_in_a_row_ == 0) return;
    log_line(
        fmt::format("kiln: step {} was skipped: its loss is {:.4g} and its gradient's norm {:.4g}",
                    result.step, result.loss, result.grad_norm));
    if (skipped_in_a_row_ < kMostSkippedInARow) return;
    course_.settle();
    fail("training diverged: {} steps in a row were not finite; try a lower learning rate",
         skipped_in_a_row_);
  }

  /// Returns whether this step has a checkpoint, or will have.
  bool save(bool in_background) {
    const SnapshotWriter write = course_.writer();
    // A checkpoint of nothing but steps that were not finite could only push out a better one.
    const bool worth_it = write && step() > saved_step_ &&
                          (step() - skipped_in_a_row_ > saved_step_ || !in_background);
    if (worth_it) {
      saver_.save(engine_.snapshot(), write, in_background);
      saved_step_ = step();
    }
    if (!in_background) saver_.finish();
    considered_step_ = step();
    saved_at_ = Clock::now();
    return write && step() > 0 && saved_step_ == step();
  }

  void do_chores() {
    for (const Chore& chore : timetable_.chores) {
      const bool due =
          is_finished() || is_due(chore.every) || (step() == 0 && chore.before_first_step);
      if (!due || StopSignals::received() != 0) continue;
      try {
        chore.run(step());
      } catch (const std::exception& error) {
        log_line(fmt::format("kiln: warning: {} failed at step {}: {}", chore.name, step(),
                             error.what()));
      }
    }
    course_.settle();
  }

  StopSignals signals_;
  Engine& engine_;
  Course& course_;
  const Timetable& timetable_;
  Saver saver_;
  int64_t saved_step_;
  int64_t considered_step_ = saved_step_;  ///< The last that a checkpoint was due at.
  Clock::time_point saved_at_ = Clock::now();
  int skipped_in_a_row_ = 0;
};

}  // namespace

void run_course(Engine& engine, Course& course, const Timetable& timetable) {
  Runner(engine, course, timetable).run();
}

}  // namespace kiln
