#include "cli/flags.h"
#include "cli/process.h"
#include "core/check.h"
#include "cuda/backend.h"
#include "llmc/train.h"

namespace kiln::cli {

int run_llmc(const std::vector<std::string>& arguments) {
  if (arguments == std::vector<std::string>{"--help"}) {
    fmt::print("{}", llmc::usage());
    return 0;
  }
  const llmc::Options options = llmc::parse_options(arguments);
  run_as_rank(llmc::launch_of(options), [&](const distributed::ProcessGroup& group) {
    llmc::Inputs inputs(options, group);
    ComputeFlags flags;
    flags.device = options.device;
    flags.precision = options.precision;
    const Compute compute = flags.open(group);
    llmc::train(compute, inputs,
                [&] { return compute.backend->info().is_gpu ? cuda::describe_load() : "no GPU"; });
  });
  return 0;
}

void add_llmc(Command& program) {
  program.add("llmc", "Train by llm.c's flags, with its output and files",
              [] { return run_llmc({}); });
}

}  // namespace kiln::cli
