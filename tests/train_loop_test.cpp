// Saving, resuming and skipping, below the command line.

#include "train/loop/train_loop.h"

#include <cmath>
#include <csignal>
#include <future>

#include "formats/checkpoint.h"
#include "lab/verify.h"
#include "support.h"

namespace kiln::test {
namespace {

using testing::ElementsAre;

const Config kTiny{.layers = 1, .heads = 1, .channels = 64, .context = 16, .vocab = 50};
constexpr int64_t kOutlierStep = 140;

/// Rows use only two token ids, except at `kOutlierStep`, where they use all and the loss jumps.
struct TestBatches : BatchSource {
  Batch batch(int64_t step) override {
    return Batch::of_rows(lab::random_tokens({2, 4, 16}, step == kOutlierStep ? kTiny.vocab : 2,
                                             Random(step, Purpose::kLab)));
  }
};

class TestCallbacks : public TrainCallbacks {
 public:
  void train(Engine& engine, const LoopConfig& config, const distributed::ProcessGroup& group = {},
             const StopCheck& should_stop = {}) {
    TestBatches batches;
    train_loop(engine, batches, *this, config, group, should_stop);
  }
  void report(const StepResult& result) override {
    results.push_back(result);
    if (on_step) on_step(result.step);
  }
  SnapshotWriter writer() override { return write; }

  std::vector<StepResult> results;
  std::function<void(int64_t)> on_step;
  SnapshotWriter write;
};

LoopConfig loop(int64_t steps) {
  return {{.decay = Decay::kConstant, .peak = 1e-3, .steps = steps}};
}

class TrainLoop : public TargetTest {
 protected:
  static StepSettings settings(OutlierLimits limits = {}) {
    return {.batch = 2, .seq = 16, .micro_batches = 2, .dropout = 0.1F, .outliers = limits};
  }
};

TEST_P(TrainLoop, AnOutlierChangesNothingAndIsNamed) {
  for (const auto& [limits, skip] : {std::pair{OutlierLimits{6, 0}, Skip::kLossOutlier},
                                     {{0, 1e-3F}, Skip::kNormOutlier},
                                     {{}, Skip::kNo}}) {
    Engine engine(compute(), noisy_weights(kTiny), settings(limits));
    TestCallbacks callbacks;
    callbacks.train(engine, loop(kOutlierStep));
    const Tensor before = flattened(engine.snapshot().weights());
    callbacks.train(engine, loop(kOutlierStep + 1));
    EXPECT_EQ(callbacks.results.back().skip, skip);
    EXPECT_EQ(same_bytes(flattened(engine.snapshot().weights()), before), skip != Skip::kNo);
    EXPECT_TRUE(std::isnan(callbacks.results[kOutlierWindow - 1].loss_z));
    EXPECT_TRUE(std::isfinite(callbacks.results[kOutlierWindow].loss_z));
  }
}

TEST_P(TrainLoop, ACheckpointGoesOnBitForBitWithItsOutlierWindows) {
  const TempFolder folder;
  Engine whole(compute(), noisy_weights(kTiny), settings({6, 0}));
  TestCallbacks first;
  first.write = [&](const Snapshot& snapshot) {
    write_checkpoint({snapshot, "{}"}, Tokenizer(), checkpoint_path(folder / "", snapshot.steps));
  };
  LoopConfig saving = loop(150);
  saving.save_every = {135};
  first.train(whole, saving);

  const Snapshot snapshot = read_checkpoint(checkpoint_path(folder / "", 135)).snapshot;
  Engine resumed(compute(), snapshot.weights(), settings({6, 0}));
  resumed.restore(snapshot);
  TestCallbacks second;
  second.train(resumed, loop(150));
  ASSERT_EQ(second.results.size(), 15);
  for (const StepResult& result : second.results) {
    EXPECT_EQ(result.loss, first.results[result.step - 1].loss);
    EXPECT_EQ(result.norm_z, first.results[result.step - 1].norm_z);
    EXPECT_EQ(result.skip == Skip::kLossOutlier, result.step == kOutlierStep + 1);
  }
  for (const Snapshot::Part part : snapshot.parts()) {
    EXPECT_TRUE(same_bytes(flattened(resumed.snapshot().weights(part)),
                           flattened(whole.snapshot().weights(part))));
  }
}

TEST_P(TrainLoop, TrainingGoesOnWhileACheckpointIsWritten) {
  Engine engine(compute(), noisy_weights(kTiny), settings());
  TestCallbacks callbacks;
  std::promise<void> went_on;
  Tensor at_the_pause;
  callbacks.on_step = [&](int64_t step) {
    if (step == 3) at_the_pause = flattened(engine.snapshot().weights());
    if (step == 5) went_on.set_value();
  };
  callbacks.write = [&](const Snapshot& snapshot) {
    ASSERT_EQ(went_on.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
    EXPECT_TRUE(same_bytes(flattened(snapshot.weights()), at_the_pause));
  };
  callbacks.train(engine, {loop(5).schedule, {}, {3}, 0, false});
}

TEST_P(TrainLoop, SavingComesFirstAndAFailedTaskEndsNothing) {
  Engine engine(compute(), noisy_weights(kTiny), settings());
  TestCallbacks callbacks;
  std::vector<std::string> events;
  callbacks.write = [&](const Snapshot& snapshot) {
    events.push_back("save " + std::to_string(snapshot.steps));
  };
  const auto failing = [&](int64_t step) {
    events.push_back("task " + std::to_string(step));
    throw InputError("planted");
  };
  callbacks.train(engine, {loop(5).schedule, {{"a task", 2, failing, true}}});
  EXPECT_THAT(events, ElementsAre("task 0", "task 2", "task 4", "save 5", "task 5"));
}

TEST_P(TrainLoop, ASignalSavesAllThatWasReported) {
  Engine engine(compute(), noisy_weights(kTiny), settings());
  TestCallbacks callbacks;
  int64_t saved = 0;
  int signal = 0;
  callbacks.on_step = [&](int64_t step) { signal = step == 3 ? SIGTERM : 0; };
  callbacks.write = [&](const Snapshot& snapshot) { saved = snapshot.steps; };
  // The loop remembers a request that is made only once.
  const StopCheck should_stop = [&] { return std::exchange(signal, 0); };
  EXPECT_THAT([&] { callbacks.train(engine, loop(100), {}, should_stop); },
              testing::Throws<Interrupted>(testing::Field(&Interrupted::signal, SIGTERM)));
  EXPECT_EQ(saved, callbacks.results.size());
  EXPECT_THAT(saved, testing::AnyOf(3, 4));  // A GPU had the next one queued.
}

TEST_P(TrainLoop, BadDataIsUnreadAndTheStepsBeforeItAreSaved) {
  struct BadAtStep3 : TestBatches {
    Batch batch(int64_t step) override {
      if (++position > 3) throw InputError("planted");
      return TestBatches::batch(step);
    }
    void take_back() override { --position; }
    int64_t position = 0;
  } batches;
  TestCallbacks callbacks;
  std::vector<int64_t> saved;
  callbacks.write = [&](const Snapshot& snapshot) { saved = {snapshot.steps, batches.position}; };
  Engine engine(compute(), noisy_weights(kTiny), settings());
  expect_rejected([&] { train_loop(engine, batches, callbacks, loop(100)); }, {"planted"});
  EXPECT_THAT(saved, ElementsAre(3, 3));
}

TEST_P(TrainLoop, StepsThatAreNotFiniteEndTheRunUnsaved) {
  const HostWeights weights = noisy_weights(kTiny);
  weights["final_norm.bias"].as<float>()[0] = INFINITY;
  Engine engine(compute(), weights, settings());
  TestCallbacks callbacks;
  callbacks.write = [](const Snapshot&) { ADD_FAILURE() << "it saved"; };
  EXPECT_THAT([&] { callbacks.train(engine, {loop(100).schedule, {}, {1}}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("5 steps in a row")));
  const auto write = [](const Snapshot& snapshot) { flattened(snapshot.weights()); };
  EXPECT_THAT([&] { Saver().save(engine.snapshot(), write, false); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("not finite")));
}

TEST_P(TrainLoop, SavingByTheClockNeverStallsARunThatIsNotFinite) {
  const HostWeights weights = noisy_weights(kTiny);
  weights["final_norm.bias"].as<float>()[0] = NAN;
  Engine engine(compute(), weights, settings());
  TestCallbacks callbacks;
  callbacks.train(engine, {loop(4).schedule, {}, {}, 1e-12});
  EXPECT_EQ(callbacks.results.size(), 4);
}

INSTANTIATE_TEST_SUITE_P(On, TrainLoop, testing::Values(kCpu, kGpuBf16),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kiln::test
