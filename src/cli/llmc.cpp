#include "cli/command.h"
#include "cli/process.h"
#include "cli/stop_signals.h"
#include "core/check.h"
#include "cuda/backend.h"
#include "llmc/train.h"
#include "settings/train_settings.h"

namespace kiln::cli {
namespace {

ComputeSettings compute_settings(const llmc::Options& options) {
  ComputeSettings settings;
  const SettingsTable table = table_of(settings);
  find_setting(table, "--device")->set({options.device});
  find_setting(table, "--precision")->set({options.precision});
  return settings;
}

}  // namespace

int run_llmc(const std::vector<std::string>& arguments) {
  if (arguments == std::vector<std::string>{"--help"}) {
    fmt::print("{}", llmc::usage());
    return 0;
  }
  const llmc::Options options = llmc::parse_options(arguments);
  run_as_rank(llmc::launch_of(options), [&](const distributed::ProcessGroup& group) {
    llmc::Inputs inputs(options, group);
    const Compute compute = compute_settings(options).open(group);
    llmc::Trainer trainer(compute, inputs);
    // Until here there is nothing to save, so a signal ends the process at once.
    const StopSignals signals;
    trainer.train([&] { return compute.backend->info().is_gpu ? cuda::describe_load() : "no GPU"; },
                  StopSignals::received);
  });
  return 0;
}

void add_llmc(Command& program) {
  program.add({"llmc", "Train by llm.c's flags, with its output and files",
               "-i train.bin -j val.bin -e d12 -b 4 -t 1024"},
              [] { return run_llmc({}); });
}

}  // namespace kiln::cli
