#include "train/course.h"

#include <algorithm>
#include <chrono>

#include "core/check.h"
#include "core/log.h"
#include "dist/vitals.h"
#include "train/stop_signals.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkippedInARow = 5;

/// What may pause the steps, which only some ranks know of.
struct News {
  int signal = 0;
  bool is_time_to_save = false;
  bool write_has_ended = false;

  explicit operator bool() const { return signal != 0 || is_time_to_save || write_has_ended; }
};

/// Each decision here follows from the steps' results or from `confer`, so all ranks take the same.
class Runner {
 public:
  Runner(Engine& engine, Course& course, const Timetable& timetable, const dist::Team& team)
      : engine_(engine),
        course_(course),
        timetable_(timetable),
        team_(team),
        saved_step_(engine.steps_done()) {}

  void run() {
    // A run of no steps still leaves its starting weights.
    if (timetable_.schedule.steps == 0 && step() == 0 && timetable_.save_at_end) {
      if (const SnapshotWriter write = course_.writer()) take_checkpoint(write, false);
    }
    do_chores();
    while (!is_finished() && confer().signal == 0) run_to(next_pause());
    if (is_finished()) {
      finish_writing();
      return;
    }
    const bool saved = save(false);
    const int signal = confer().signal;
    throw Interrupted(signal, fmt::format("stopped by signal {} after step {}{}", signal, step(),
                                          saved ? ", which is saved" : ""));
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

  /// Any rank's signal counts, but only rank 0's clock.
  [[nodiscard]] News confer() const {
    const std::vector<News> all =
        team_.gather(News{StopSignals::received(), is_time_to_save(), saver_.has_ended()});
    News agreed = all[0];
    for (const News& news : all) agreed.signal = std::max(agreed.signal, news.signal);
    return agreed;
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
    if (const std::exception_ptr bad_data = take_steps(pause)) {
      // Bad data can show up hours into a run. What was learned until then is still good.
      save(false);
      std::rethrow_exception(bad_data);
    }
    const News news = confer();
    if (news.write_has_ended) finish_writing();
    const std::vector<int64_t>& intervals = timetable_.save_every;
    const bool due =
        step() == pause && std::any_of(intervals.begin(), intervals.end(),
                                       [this](int64_t every) { return is_due(every); });
    if (due || news.is_time_to_save || (is_finished() && timetable_.save_at_end))
      save(!is_finished());
    if (step() == pause) do_chores();
  }

  /// Until `pause` or until there is news. Returns the error if a step's rows could not be read.
  std::exception_ptr take_steps(int64_t pause) {
    std::optional<dist::Stepping> stepping;
    if (is_warm_) stepping.emplace();
    Tensor rows;
    std::exception_ptr bad_data;
    const auto stop_or_read = [&] {
      if (confer()) return true;
      try {
        rows = course_.rows(step());
      } catch (const InputError&) {
        bad_data = std::current_exception();
      }
      return bad_data != nullptr;
    };
    const auto report = [&](const StepResult& result) {
      if (!std::exchange(is_warm_, true)) stepping.emplace();
      course_.report(result);
      if (result.step < pause) course_.settle();
      count_skip(result);
    };
    engine_.run(pause, [&](int64_t) { return rows; }, timetable_.schedule, report, stop_or_read);
    return bad_data;
  }

  void count_skip(const StepResult& result) {
    skipped_in_a_row_ = result.skip == Skip::kNotFinite ? skipped_in_a_row_ + 1 : 0;
    if (skipped_in_a_row_ == 0) return;
    log_line(
        fmt::format("kiln: step {} was skipped: its loss is {:.4g} and its gradient's norm {:.4g}",
                    result.step, result.loss, result.grad_norm));
    if (skipped_in_a_row_ < kMostSkippedInARow) return;
    course_.settle();
    finish_writing();
    fail("training diverged: {} steps in a row were not finite; try a lower learning rate",
         skipped_in_a_row_);
  }

  /// Returns whether this step has a checkpoint, or will have.
  bool save(bool in_background) {
    const SnapshotWriter write = course_.writer();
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
    team_.together([&] {
      if (team_.leads()) saver_.save(snapshot, write, in_background);
    });
    saved_step_ = step();
  }

  void finish_writing() {
    team_.together([this] { saver_.finish(); });
  }

  void do_chores() {
    for (const Chore& chore : timetable_.chores) {
      const bool due =
          is_finished() || is_due(chore.every) || (step() == 0 && chore.before_first_step);
      if (!due || confer().signal != 0) continue;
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
  const dist::Team& team_;
  Saver saver_;
  int64_t saved_step_;
  int64_t considered_step_ = saved_step_;  ///< The last that a checkpoint was due at.
  Clock::time_point saved_at_ = Clock::now();
  int skipped_in_a_row_ = 0;
  bool is_warm_ = false;  ///< The first step also tunes the matmuls and records the graph.
};

}  // namespace

void run_course(Engine& engine, Course& course, const Timetable& timetable,
                const dist::Team& team) {
  Runner(engine, course, timetable, team).run();
}

}  // namespace kiln
