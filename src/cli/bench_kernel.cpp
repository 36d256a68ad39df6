#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "cli/flags.h"
#include "data/paths.h"
#include "lab/kernel_bench.h"
#include "ops/routing.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct BenchKernelFlags {
  std::vector<std::string> names, variants, data;
  lab::CaseShape shape;
  std::optional<int64_t> heads;
  bool quick = false;
  bool list = false;
  ComputeFlags compute;
};

std::vector<lab::Case> chosen_cases(const std::vector<std::string>& names) {
  if (names.empty()) return lab::all_cases();
  std::vector<lab::Case> cases;
  for (const std::string& name : names) {
    for (const lab::Case& found : lab::cases_named(name)) cases.push_back(found);
  }
  return cases;
}

void check_variant_names(const std::vector<std::string>& names, const std::vector<lab::Case>& cases,
                         const Backend& backend) {
  std::set<std::string_view> known;
  for (const Variant& variant : backend.variants()) {
    for (const lab::Case& which : cases) {
      if (variant.op == which.op) known.insert(variant.name);
    }
  }
  for (const std::string& name : names) {
    if (!known.contains(name)) {
      reject("unknown variant '{}'; here the chosen kernels have {}", name, fmt::join(known, ", "));
    }
  }
}

/// Each kernel with its cases, and this device's variants in the order that they are tried.
void print_list(const std::vector<lab::Case>& cases, const Backend& backend, bool json) {
  Json kernels = Json::array();
  for (const lab::Case& which : cases) {
    if (kernels.empty() || kernels.back()["kernel"] != which.kernel) {
      std::vector<std::string_view> variants;
      for (const Variant& variant : backend.variants()) {
        if (variant.op == which.op) variants.push_back(variant.name);
      }
      kernels.push_back({{"kernel", which.kernel}, {"variants", variants}});
      if (!json) fmt::print("{:<28}{}\n", which.kernel, fmt::join(variants, ", "));
    }
    kernels.back()["cases"].push_back(which.label);
  }
  if (json) fmt::print("{}\n", to_line({{"device", backend.info().name}, {"kernels", kernels}}));
}

/// Prints rows as they come, or keeps them for JSON.
class Table {
 public:
  Table(const Compute& compute, bool json)
      : json_(json),
        ceilings_(lab::measure_ceilings(compute)),
        result_{{"device", compute.backend->info().name},
                {"precision", to_string(compute.dtype)},
                {"copy_gb_per_s", ceilings_.bytes_per_second / 1e9},
                {"matmul_tflop_per_s", ceilings_.flops_per_second / 1e12},
                {"rows", Json::array()}} {
    if (json_) return;
    fmt::print("{} in {}. Ceilings: copy {:.0f} GB/s, matmul {:.4g} TFLOP/s\n",
               compute.backend->info().name, to_string(compute.dtype),
               ceilings_.bytes_per_second / 1e9, ceilings_.flops_per_second / 1e12);
    fmt::print("{:<26}{:<25}{:<14}{:>7}{:>11}{:>17}{:>9}\n", "kernel", "case", "variant", "block",
               "ms", "rate", "ceiling");
  }

  void add(const lab::Case& which, const lab::Cost& cost, const lab::KernelTiming& timing) {
    const double ms = timing.milliseconds;
    const double gb_per_s = cost.bytes / ms / 1e6;
    const double tflop_per_s = cost.flops / ms / 1e9;
    const double share = ceilings_.floor_milliseconds(cost) / ms;
    failed_ = failed_ || !timing.check.passed;
    if (json_) {
      Json row{{"kernel", which.kernel},
               {"case", which.label},
               {"variant", timing.variant},
               {"block", timing.block_size > 0 ? Json(timing.block_size) : Json()},
               {"passed", timing.check.passed},
               {"max_error", timing.check.max_error}};
      if (timing.check.passed) {
        row.update(Json{{"ms", ms},
                        {"gb_per_s", gb_per_s},
                        {"tflop_per_s", tflop_per_s},
                        {"ceiling_share", share}});
      }
      result_["rows"].push_back(row);
      return;
    }
    fmt::print("{:<26}{:<25}{:<14}{:>7}", which.kernel, which.label, timing.variant,
               timing.block_size > 0 ? std::to_string(timing.block_size) : "default");
    if (timing.check.passed) {
      fmt::print("{:>11.4f}{:>17}{:>8.0f}%\n", ms,
                 ceilings_.is_memory_bound(cost) ? fmt::format("{:.1f} GB/s", gb_per_s)
                                                 : fmt::format("{:.4g} TFLOP/s", tflop_per_s),
                 100 * share);
    } else {
      fmt::print("  FAILED: {} mismatches, largest error {:.2e}, RMSE {:.2e}\n",
                 timing.check.mismatches, timing.check.max_error, timing.check.rmse);
    }
    std::fflush(stdout);
  }

  /// Returns the exit status.
  [[nodiscard]] int finish() const {
    if (json_) fmt::print("{}\n", to_line(result_));
    return failed_ ? 1 : 0;
  }

 private:
  bool json_;
  bool failed_ = false;
  lab::Ceilings ceilings_;
  Json result_;
};

int run_bench_kernel(const BenchKernelFlags& flags) {
  const std::vector<lab::Case> cases = chosen_cases(flags.names);
  if (flags.list) {
    print_list(cases, *flags.compute.open().backend, flags.compute.json);
    return 0;
  }
  lab::CaseShape shape = flags.shape;
  shape.heads = flags.heads.value_or(shape.channels % 64 == 0 ? shape.channels / 64 : 1);
  Config{shape.layers, shape.heads, shape.channels, shape.seq, shape.vocab}.validate("the shape");
  if (shape.kv_heads > 0 && shape.heads % shape.kv_heads != 0)
    reject("--kv-heads {} does not divide {} heads", shape.kv_heads, shape.heads);
  if (shape.picks > shape.experts)
    reject("--picks {} is more than {} experts", shape.picks, shape.experts);
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  const TokenStream text(files, Tokenizer::bytes(), shape.vocab);
  if (!files.empty() && text.size() == 0) reject("--data has no tokens");
  if (!files.empty()) shape.text = &text;

  const Compute compute = flags.compute.open();
  shape.dtype = shape.grad_dtype = compute.dtype;
  check_variant_names(flags.variants, cases, *compute.backend);
  Table table(compute, flags.compute.json);
  for (const lab::Case& which : cases) {
    if (files.empty() && which.label.starts_with("text")) {
      notice_once("with no --data, the \"text\" cases use made-up ids that follow Zipf's law");
    }
    const lab::KernelReport report =
        bench_kernel(compute, which, {shape, flags.variants, !flags.quick});
    for (const lab::KernelTiming& timing : report.timings) table.add(which, report.cost, timing);
  }
  return table.finish();
}

}  // namespace

void add_bench_kernel(Command& bench) {
  const auto flags = std::make_shared<BenchKernelFlags>();
  Command command = bench.add(
      {"kernel", "Check and time each variant of a kernel", "swiglu layernorm --batch 4 --quick"},
      [flags] { return run_bench_kernel(*flags); });
  command.section("The kernels and their shape");
  command.texts("NAME", flags->names, "The kernels. Default: all");
  command.toggle("--list", flags->list,
                 "Only list the kernels, with their variants on this device");
  command.texts("--variant", flags->variants, "Only these variants");
  command.toggle("--quick", flags->quick, "Only each variant's default block size");
  command.number("--batch", flags->shape.batch, kExtent, "B");
  command.number("--seq", flags->shape.seq, kExtent, "T");
  command.number("--channels", flags->shape.channels, kExtent, "C");
  command.number("--heads", flags->heads, kExtent, "Default: C / 64");
  command.number("--kv-heads", flags->shape.kv_heads, {0, 1024}, "0 for one for each head");
  command.number("--head-size", flags->shape.head_size, {0, 65536}, "0 for C / heads");
  command.number("--mlp", flags->shape.mlp, {0, 1 << 20},
                 "The MLP's width; 0 for 4 C, or C for an expert");
  command.number("--experts", flags->shape.experts, {1, kMostExperts}, "In a mixture");
  command.number("--picks", flags->shape.picks, {1, kMostPicks}, "Experts for each token");
  command.number("--vocab", flags->shape.vocab, kExtent, "V");
  command.number("--layers", flags->shape.layers, kExtent, "Sizes the optimizer's kernels");
  command.texts("--data", flags->data, "Real tokens for the encoder's kernels");
  flags->compute.declare(command);
}

}  // namespace kiln::cli
