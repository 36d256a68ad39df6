#include "cli/flags.h"
#include "core/format_bytes.h"
#include "data/paths.h"
#include "lab/step_bench.h"
#include "lab/verify.h"
#include "system/json.h"
#include "train/loop/progress.h"

namespace kiln::cli {
namespace {

struct BenchStepFlags {
  TrainSettings step;
  ComputeFlags compute;
  int64_t warmup = 5;
  int64_t steps = 30;
  bool profile = false;
};

Json profile_json(const std::vector<lab::OpProfile>& profile) {
  Json rows = Json::array();
  for (const lab::OpProfile& op : profile) {
    rows.push_back({{"kernel", op.kernel},
                    {"variant", op.variant},
                    {"calls", op.calls},
                    {"ms", op.milliseconds},
                    {"floor_ms", op.floor_milliseconds}});
  }
  return rows;
}

void print_profile(std::vector<lab::OpProfile> profile, const lab::Ceilings& ceilings) {
  lab::OpProfile total{"total", ""};
  for (const lab::OpProfile& op : profile) {
    total.calls += op.calls;
    total.milliseconds += op.milliseconds;
    total.floor_milliseconds += op.floor_milliseconds;
  }
  profile.push_back(total);
  fmt::print(
      "\nEach op alone on one stream. Floors are at {:.0f} GB/s and {:.4g} TFLOP/s, as measured.\n",
      ceilings.bytes_per_second / 1e9, ceilings.flops_per_second / 1e12);
  fmt::print("{:<28}{:<14}{:>6}{:>10}{:>10}\n", "kernel", "variant", "calls", "ms", "floor");
  for (const lab::OpProfile& op : profile) {
    fmt::print("{:<28}{:<14}{:>6}{:>10.3f}{:>10.3f}\n", op.kernel, op.variant, op.calls,
               op.milliseconds, op.floor_milliseconds);
  }
}

int run_bench_step(const BenchStepFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.step.data, "--data");
  ModelSource model(flags.step.model);
  const Tokenizer tokenizer =
      flags.step.text.tokenizer_for(model, use_for(files, TokenizerUse::kIds));
  validate(flags.step.lora);
  flags.step.lora.apply_to(model);
  const Config& config = model.config();
  std::ignore = resolve_seq(flags.step.seq, config);  // A bad --seq fails before data is read.
  const TokenStream data =
      files.empty()
          ? TokenStream(lab::random_tokens({(1 << 22) + 1}, config.vocab, Random(0, Purpose::kLab)),
                        config.vocab)
          : TokenStream(files, tokenizer, config.vocab, flags.step.text.reading);
  model.fetch();
  const Compute compute = flags.compute.open();
  const StepSettings step = fit_step(flags.step, config, compute, [&](const StepSettings& s) {
    return training_bytes(compute, config, s);
  });
  const lab::StepBench bench{step, data, flags.warmup, flags.steps};
  const WeightSource weights = model.weights(step.seed);

  const lab::StepTiming timing = lab::time_steps(compute, weights, bench);
  const lab::Ceilings ceilings = flags.profile ? lab::measure_ceilings(compute) : lab::Ceilings();
  const auto profile = flags.profile ? lab::profile_steps(compute, weights, bench, ceilings)
                                     : std::vector<lab::OpProfile>();
  const Throughput throughput(compute, config, step);
  const double tokens_per_second = throughput.tokens_per_second(timing.milliseconds);
  const std::optional<double> mfu = throughput.mfu(timing.milliseconds);
  if (flags.compute.json) {
    Json result{{"device", compute.backend->info().name},
                {"precision", compute.precision()},
                {"batch", step.batch},
                {"seq", step.seq},
                {"ms", timing.milliseconds},
                {"tokens_per_s", tokens_per_second},
                {"mfu", mfu ? Json(*mfu) : Json()},
                {"memory_bytes", timing.memory_bytes},
                {"loss", timing.loss}};
    if (flags.profile) result["profile"] = profile_json(profile);
    fmt::print("{}\n", to_line(result));
    return 0;
  }
  fmt::print("{} × {} × {} on {} in {}: {:.3f} ms a step, {:.0f} tokens/s{}, {}, loss {:.4f}\n",
             step.micro_batches, step.batch, step.seq, compute.backend->info().name,
             compute.precision(), timing.milliseconds, tokens_per_second,
             mfu ? fmt::format(", MFU {:.1f}%", 100 * *mfu) : "", format_bytes(timing.memory_bytes),
             timing.loss);
  if (flags.profile) print_profile(profile, ceilings);
  return 0;
}

}  // namespace

void add_bench_step(Command& bench) {
  const auto flags = std::make_shared<BenchStepFlags>();
  const auto declared = std::make_shared<Command>(bench);
  Command& command = *declared =
      bench.add({"step", "Time whole training steps, on --data or on random tokens",
                 "--model d12 --batch 4 --seq 64 --profile"},
                [flags, declared] {
                  flags->step.given = declared->given(table_of(flags->step));
                  return run_bench_step(*flags);
                });
  flags->step.model = "d12";
  const SettingsTable table = table_of(flags->step);
  command.settings(rows_named(table, {"--model", "--data"}));
  command.section("Timing");
  command.number("--warmup", flags->warmup, kCount, "Steps that are not timed");
  command.number("--steps", flags->steps, kPositive, "Steps to take the median of");
  command.toggle("--profile", flags->profile, "Also print each op's time beside its floor");
  command.settings(rows_named(
      table, {"--batch", "--seq", "--tokens-per-step", "--dropout", "--recompute", "--seed"}));
  command.settings(rows_named(table, {"--offload", "--memory"}));
  command.settings(table_of(flags->step.lora));
  command.settings(rows_named(table, {"--optimizer", "--optimizer-state", "--muon-momentum"}));
  command.settings(table_of(flags->step.text));
  flags->compute.declare(command);
  command.settings(rows_named(table, {"--no-graph"}));
}

}  // namespace kiln::cli
