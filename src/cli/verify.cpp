#include "lab/verify.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "cli/flags.h"
#include "system/json.h"

namespace kiln::cli {
namespace {

struct VerifyFlags {
  std::string model, activations, debug_state, write;
  int64_t batch = 4;
  std::optional<int64_t> seq;
  int64_t seed = 0;
  ComputeFlags compute;
};

/// "attention=cudnn" and the like.
std::set<std::string> attention_paths(const lab::Findings& findings) {
  std::set<std::string> paths;
  for (const lab::Finding& finding : findings) {
    if (finding.kernel.starts_with("attention"))
      paths.insert(finding.kernel + "=" + finding.variant);
  }
  return paths;
}

void print_json(const lab::Findings& findings, const Compute& compute, int64_t failed) {
  Json rows = Json::array();
  for (const lab::Finding& f : findings) {
    rows.push_back({{"layer", f.layer < 0 ? Json() : Json(f.layer)},
                    {"kernel", f.kernel},
                    {"variant", f.variant},
                    {"mismatches", f.comparison.mismatches},
                    {"max_error", f.comparison.max_error},
                    {"rmse", f.comparison.rmse},
                    {"passed", f.comparison.passed}});
  }
  fmt::print("{}\n", to_line({{"device", compute.backend->info().name},
                              {"precision", compute.precision()},
                              {"attention", attention_paths(findings)},
                              {"failed", failed},
                              {"checks", rows}}));
}

void print_table(const lab::Findings& findings, const Compute& compute, int64_t failed) {
  fmt::print("{:>5}  {:<32}{:<14}{:>10}{:>11}{:>11}\n", "layer", "kernel", "variant", "mismatches",
             "max error", "RMSE");
  for (const lab::Finding& f : findings) {
    fmt::print("{:>5}  {:<32}{:<14}{:>10}{:>11.2e}{:>11.2e}  {}\n",
               f.layer < 0 ? "-" : std::to_string(f.layer), f.kernel, f.variant,
               f.comparison.mismatches, f.comparison.max_error, f.comparison.rmse,
               f.comparison.passed ? "ok" : "FAILED");
  }
  const std::set<std::string> paths = attention_paths(findings);
  if (!paths.empty()) fmt::print("Attention ran as {}\n", fmt::join(paths, ", "));
  fmt::print("{} of {} checks failed, on {} in {}\n", failed, findings.size(),
             compute.backend->info().name, compute.precision());
}

int run_verify(const VerifyFlags& flags) {
  constexpr int64_t kUsualSeq = 64;
  const ModelSource source(flags.model);
  const int64_t seq = resolve_seq(flags.seq, source.config(), kUsualSeq);
  reject_if_taken(flags.write);
  // The files hold fp32 results, and their limits are for fp32.
  const bool with_file = !(flags.activations + flags.debug_state + flags.write).empty();
  const Compute compute = flags.compute.open(with_file ? DType::kF32 : DType::kBF16);
  const WeightSource weights = source.weights(flags.seed);

  if (!flags.write.empty()) {
    lab::write_activations(compute, weights, flags.batch, seq, flags.seed, flags.write);
    fmt::print("{}\n",
               flags.compute.json ? to_line({{"file", flags.write}}) : "Wrote " + flags.write);
    return 0;
  }
  lab::Findings findings;
  if (!flags.activations.empty()) {
    findings = lab::verify_activations(compute, weights, flags.activations);
  } else if (!flags.debug_state.empty()) {
    findings = lab::verify_debug_state(compute, weights, flags.debug_state);
  } else {
    findings = lab::verify_kernels(compute, weights, flags.batch, seq, flags.seed);
  }
  const int64_t failed = std::count_if(findings.begin(), findings.end(),
                                       [](const lab::Finding& f) { return !f.comparison.passed; });
  (flags.compute.json ? print_json : print_table)(findings, compute, failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace

void add_verify(Command& program) {
  const auto flags = std::make_shared<VerifyFlags>();
  Command command = program.add({"verify", "Check each kernel, against the CPU, float64 or a file",
                                 "--model layers=2,heads=2,channels=128"},
                                [flags] { return run_verify(*flags); });
  command.section("What to check");
  command.text("--model", flags->model, kModelHelp);
  command.require("--model");
  command.text("--activations", flags->activations, "Check against a kernel verification file");
  command.text("--debug-state", flags->debug_state, "Check against llm.c's debug state");
  command.text("--write", flags->write, "Make a kernel verification file");
  command.exclude_each_other({"--activations", "--debug-state", "--write"});
  command.number("--batch", flags->batch, kExtent, "Rows, where no file gives them");
  command.number("--seq", flags->seq, kExtent, "Tokens in a row, likewise. Default: 64");
  command.number("--seed", flags->seed, {0, INT64_MAX}, "For the tokens, and for fresh weights");
  flags->compute.declare(command);
}

}  // namespace kiln::cli
