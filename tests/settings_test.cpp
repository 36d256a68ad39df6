// Checking, storing and resuming a run's settings, and training with no command line.

#include "settings/train_settings.h"

#include <cmath>
#include <csignal>

#include "support.h"
#include "train/loop/trainer.h"

namespace kiln::test {
namespace {

using testing::ElementsAre;

/// Returns a valid value that differs from the one that the setting has.
Setting::Values another_value(const Setting& setting) {
  switch (setting.type) {
    case Setting::Type::kToggle:
      return {"true"};
    case Setting::Type::kChoice:
      return {setting.choices.back()};
    case Setting::Type::kTexts:
      return {"a", "b"};
    case Setting::Type::kReal:
      return {setting.name == "--rank-timeout" || setting.name == "--tokens" ? "7" : "0.123456"};
    default:
      return {"7"};
  }
}

TEST(Settings, EachRowHasItsOwnMemberAndSurvivesStorage) {
  TrainSettings defaults;
  const SettingsTable default_rows = table_of(defaults);
  for (std::size_t changed = 0; changed < default_rows.size(); ++changed) {
    TrainSettings settings;
    const Setting row = table_of(settings)[changed];
    const Setting::Values value = another_value(row);
    ASSERT_NE(row.get(), value) << row.name;
    EXPECT_FALSE(row.help.empty() || row.heading.empty()) << row.name;
    row.set(value);
    TrainSettings restored = merged_with({}, to_stored(settings));
    const SettingsTable rows = table_of(restored);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const bool is_restored = i == changed && row.scope != Setting::Scope::kProcess;
      EXPECT_EQ(rows[i].get(), is_restored ? value : default_rows[i].get())
          << rows[i].name << " after a change of " << row.name;
    }
  }
}

TEST(Settings, RangesHoldWithNoCommandLine) {
  const auto expect_invalid = [](const std::function<void(TrainSettings&)>& change,
                                 const std::string& message) {
    TrainSettings settings;
    change(settings);
    expect_rejected([&] { std::ignore = plan_run(settings); }, {message});
  };
  expect_invalid([](auto& s) { s.dropout = 1; }, "--dropout 1: expected a number from 0 to 0.99");
  expect_invalid([](auto& s) { s.lr = NAN; }, "--lr nan: expected a number");
  expect_invalid([](auto& s) { s.batch = 0; }, "--batch 0: expected a whole number from 1");
  expect_invalid([](auto& s) { s.steps = -1; }, "--steps -1: expected a whole number from 1");
  expect_invalid([](auto& s) { s.resume = true; }, "--resume needs --out");
  expect_invalid([](auto& s) { s.given = {"--drop"}; }, "no setting named --drop");
  expect_invalid([](auto&) {}, "--data is required");
  expect_invalid([](auto& s) { s.data = {"text.txt"}; }, "--model is required");
  expect_rejected([] { std::ignore = merged_with({}, {{"--schedule", {"steep"}}}); },
                  {"--schedule steep: expected one of cosine, linear, wsd, constant"});
}

TEST(Settings, OnlyWhatTheUserSetOverridesAStoredRun) {
  TrainSettings settings;
  settings.beta1 = 0.5F;
  settings.given = {"--dropout"};
  const TrainSettings merged = merged_with(
      settings,
      {{"--beta1", {"0.8"}}, {"--dropout", {"0.1"}}, {"--batch", {"auto"}}, {"--lr", {"1e-3"}}});
  EXPECT_EQ(merged.beta1, 0.5F);
  EXPECT_EQ(merged.dropout, 0);
  EXPECT_EQ(merged.batch, std::nullopt);
  EXPECT_EQ(merged.lr, 1e-3);
}

TEST(Settings, ValuesThatWereStoredAsTypedKeepTheirMeaning) {
  const StoredFlags typed{
      {"--dropout", {"1.0e-1"}}, {"--raw", {"no"}}, {"--no-graph", {"1"}}, {"--text-field", {""}}};
  const StoredFlags normal = normalized(typed);
  EXPECT_THAT(normal, testing::IsSupersetOf(StoredFlags{{"--dropout", {"0.1"}},
                                                        {"--raw", {"false"}},
                                                        {"--no-graph", {"true"}},
                                                        {"--text-field", {""}},
                                                        {"--objective", {"auto"}},
                                                        {"--group", {"8"}}}));
  EXPECT_EQ(to_stored(merged_with({}, typed)), normal);
}

TEST(Settings, ARunStopsAndResumesFromItsDirectoryAlone) {
  const TempFolder folder;
  TrainSettings settings;
  settings.model = "layers=1,heads=1,channels=8,context=8";
  settings.data = {folder.write("text.txt", std::string(150, 'a') + std::string(150, 'b'))};
  settings.compute.device = DeviceChoice::kCpu;
  settings.dropout = 0.1F;
  settings.sample_tokens = 4;
  settings.out = folder / "whole";
  const RunPlan whole = plan_run(settings);
  // One end-of-text token and 300 bytes, less 15 that are held out, make 9 steps of 4 × 8 targets.
  EXPECT_THAT(whole.stored.flags.at("--steps"), ElementsAre("9"));
  EXPECT_FALSE(std::filesystem::exists(settings.out));
  const TrainingSummary expected = Trainer(whole).train();

  settings.out = folder / "stopped";
  {
    const RunPlan plan = plan_run(settings);
    int checks = 0;
    EXPECT_THROW(std::ignore = Trainer(plan).train([&] { return ++checks > 4 ? SIGINT : 0; }),
                 Interrupted);
  }
  TrainSettings again;
  again.out = settings.out;
  again.resume = true;
  const RunPlan plan = plan_run(again);
  const int64_t stopped_at = checkpoints_in(again.out).rbegin()->first;
  EXPECT_THAT(stopped_at, testing::AllOf(testing::Gt(0), testing::Lt(9)));
  EXPECT_EQ(plan.stored.flags, whole.stored.flags);
  const TrainingSummary found = Trainer(plan).train();
  EXPECT_EQ(found.model, checkpoint_path(again.out, 9));
  EXPECT_EQ(found.last_line.at("val_loss"), expected.last_line.at("val_loss"));
  EXPECT_EQ(found.sample, expected.sample);
}

}  // namespace
}  // namespace kiln::test
