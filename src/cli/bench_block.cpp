#include "cli/flags.h"
#include "lab/block_layer.h"
#include "system/json.h"

namespace kiln::cli {
namespace {

struct BenchBlockFlags {
  std::string model = "d12";
  int64_t batch = 4;
  std::optional<int64_t> seq;
  int64_t calls = 200;
  ComputeFlags compute;
};

int run_bench_block(const BenchBlockFlags& flags) {
  constexpr int64_t kUsualSeq = 64;
  const Config config = ModelSource(flags.model).config();
  const int64_t seq = resolve_seq(flags.seq, config, kUsualSeq);
  const Compute compute = flags.compute.open();
  const lab::BlockTiming timing = lab::time_block(compute, config, flags.batch, seq, flags.calls);
  const std::string& device = compute.backend->info().name;
  if (flags.compute.json) {
    fmt::print("{}\n", to_line({{"device", device},
                                {"eager_ms", timing.eager_milliseconds},
                                {"graphed_ms", timing.graphed_milliseconds}}));
  } else {
    fmt::print(
        "One block, forward and backward, {} × {} on {}: {:.3f} ms eager, {:.3f} ms graphed\n",
        flags.batch, seq, device, timing.eager_milliseconds, timing.graphed_milliseconds);
  }
  return 0;
}

}  // namespace

void add_bench_block(Command& bench) {
  const auto flags = std::make_shared<BenchBlockFlags>();
  Command command = bench.add({"block", "Time one block, eagerly and wrapped in a GraphedLayer",
                               "--model d12 --batch 4 --seq 64"},
                              [flags] { return run_bench_block(*flags); });
  command.section("The work");
  command.text("--model", flags->model, kModelHelp);
  command.number("--batch", flags->batch, kExtent, "Rows");
  command.number("--seq", flags->seq, kExtent, "Tokens in a row. Default: 64");
  command.number("--calls", flags->calls, kPositive, "Calls to take the mean of");
  flags->compute.declare(command);
}

}  // namespace kiln::cli
