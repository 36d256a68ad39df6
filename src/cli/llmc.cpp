#include "cli/flags.h"
#include "core/check.h"
#include "core/environment.h"
#include "cuda/backend.h"
#include "llmc/train.h"

namespace kiln::cli {
namespace {

/// Each of several ranks would train alone on all the data, and call that the whole run.
void reject_several_ranks(const llmc::Options& options) {
  const std::string ranks =
      options.rendezvous == "mpi"
          ? environment("OMPI_COMM_WORLD_SIZE").value_or(environment("PMI_SIZE").value_or("1"))
          : std::to_string(options.ranks);
  if (ranks != "1")
    reject(
        "this run has {} ranks, and kiln trains in one process; with the same -d, one takes as "
        "many tokens in a step",
        ranks);
}

}  // namespace

int run_llmc(const std::vector<std::string>& arguments) {
  if (arguments == std::vector<std::string>{"--help"}) {
    fmt::print("{}", llmc::usage());
    return 0;
  }
  const llmc::Options options = llmc::parse_options(arguments);
  reject_several_ranks(options);
  llmc::Inputs inputs(options);
  ComputeFlags flags;
  flags.device = options.device;
  flags.precision = options.precision;
  const Compute compute = flags.open();
  llmc::train(compute, inputs,
              [&] { return compute.backend->info().is_gpu ? cuda::describe_load() : "no GPU"; });
  return 0;
}

void add_llmc(Command& program) {
  program.add("llmc", "Train by llm.c's flags, with its output and files",
              [] { return run_llmc({}); });
}

}  // namespace kiln::cli
