#include "cli/flags.h"

#include <algorithm>

#include "core/check.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/runtime/nccl.h"
#include "distributed/host_communicator.h"

namespace kiln::cli {

void ComputeFlags::declare(Command& command) {
  command.choice("--device", device, {"auto", "cpu", "cuda"}, "auto takes a GPU if there is one");
  command.choice(
      "--precision", precision, {"auto", "fp32", "bf16", "fp8"},
      "auto is bf16 on a GPU and fp32 on the CPU. fp8 is bf16 with FP8 for training's matmuls");
  command.texts("--kernel", kernels, "OP=VARIANT[:BLOCK]: run an op with that variant");
  command.text("--tuning", tuning, "Follow the matmul choices in a run's tuning.txt");
  command.toggle("--no-cudnn", no_cudnn, "Use only kiln's own attention kernels");
  command.toggle("--one-stream", one_stream, "Keep weight gradients on the main stream");
  command.toggle("--json", json, "Print the result as JSON");
}

Compute ComputeFlags::open(DType automatic) const {
  const bool gpu = device == "cuda" || (device == "auto" && !cuda::why_unavailable());
  const bool fp8 = precision == "fp8";
  const char* needed = fp8 ? "a GPU of compute capability 8.9 or more, such as an H100" : "a GPU";
  if (!gpu && (fp8 || precision == "bf16")) {
    reject("--precision {} needs {}; the CPU computes in fp32 ({})", precision, needed,
           device == "cpu" ? "--device is cpu" : cuda::why_unavailable().value_or(""));
  }
  Compute compute;
  compute.backend =
      gpu ? cuda::make_backend({!no_cudnn, tuning, tuning_if_it_suits}) : cpu::make_backend();
  if (gpu && precision != "fp32") compute.dtype = precision == "auto" ? automatic : DType::kBF16;
  if (const DeviceInfo& info = compute.backend->info(); fp8 && !info.has_fp8)
    reject("--precision fp8 needs {}, and {} has no FP8; use bf16", needed, info.name);
  compute.fp8 = fp8;
  compute.options.kernels = parse_kernel_choices(kernels, compute.backend->variants());
  compute.options.side_stream = !one_stream;
  return compute;
}

Compute ComputeFlags::open(const distributed::ProcessGroup& group) const {
  if (group.ranks() == 1) return open();
  if (device != "cpu" && !cuda::why_unavailable()) cuda::choose_gpu(group.local_rank());
  Compute compute = open();
  const bool gpu = compute.backend->info().is_gpu;
  group.require_same({{"the device", gpu ? "a GPU" : "the CPU"}});
  compute.communicator = gpu ? cuda::make_communicator(compute.backend, group)
                             : distributed::make_host_communicator(group);
  return compute;
}

void declare_sampling(Command& command, Sampling& sampling) {
  command.number("--temperature", sampling.temperature, {0, 1e6F}, "0 is greedy");
  command.number("--top-k", sampling.top_k, kCount, "Keep the likeliest K tokens; 0 for all");
  command.number("--top-p", sampling.top_p, {0, 1},
                 "Keep the fewest tokens with this much probability");
}

int64_t resolve_seq(std::optional<int64_t> seq, const Config& config, int64_t usual) {
  if (seq && *seq > config.context) {
    reject("--seq {}: the model's context is {} tokens", *seq, config.context);
  }
  return seq.value_or(std::min(config.context, usual));
}

void StepFlags::declare(Command& command) {
  command.text("--model", model, kModelHelp);
  command.texts("--data", data, kDataHelp);
  text.declare(command);
  command.text("--batch", batch, "Rows in a micro-batch, or auto for the most that fit");
  command.number("--seq", seq, kExtent,
                 "Tokens in a row. Default: the model's context, up to 1024");
  command.number("--tokens-per-step", tokens_per_step, kPositive,
                 "Accumulate micro-batches up to this many tokens. Default: one on each rank");
  command.number("--dropout", dropout, {0, 0.99F},
                 "On embeddings, attention and residual branches");
  command.choice("--recompute", recompute, {kRecomputeNames.begin(), kRecomputeNames.end()},
                 "Trade time for memory; the result stays the same");
  command.choice("--optimizer", optimizer, {"adamw", "muon"},
                 "muon is Muon for the blocks' matrices, and AdamW for the rest");
  command.number("--muon-momentum", muon.momentum, {0, 0.99999F}, "Muon's decay of the mean");
  command.number("--seed", seed, {0, INT64_MAX}, "For weights, data order, dropout and rounding");
  command.toggle("--no-graph", no_graph, kNoGraphHelp);
}

StepSettings StepFlags::settings(const Config& config) const {
  const auto* level = std::find(kRecomputeNames.begin(), kRecomputeNames.end(), recompute);
  return {.seq = resolve_seq(seq, config),
          .dropout = dropout,
          .recompute = static_cast<Recompute>(level - kRecomputeNames.begin()),
          .muon = optimizer == "muon" ? std::optional(muon) : std::nullopt,
          .seed = static_cast<uint64_t>(seed),
          .graph = !no_graph};
}

std::optional<int64_t> StepFlags::asked_batch() const {
  return batch == "auto" ? std::nullopt : std::optional(parse_number("--batch", batch, kExtent));
}

StepSettings StepFlags::fit(const Compute& compute, const Config& config,
                            const StepSettings& settings, const BytesFor& bytes_for,
                            const distributed::ProcessGroup& group) const {
  check_parameters_fit(compute, config);
  const Backend& backend = *compute.backend;
  const auto fit_to = [&](std::optional<int64_t> rows) {
    return fit_batch(
        settings, {rows, tokens_per_step, group.ranks()}, bytes_for, usable_by_rank(backend, group),
        [&](int64_t needed) { return describe_rank_shortfall(backend, group, needed); });
  };
  StepSettings own = fit_to(asked_batch());
  const std::vector<int64_t> batches = group.gather(own.batch);
  const int64_t least = *std::min_element(batches.begin(), batches.end());
  return least == own.batch ? own : fit_to(least);
}

}  // namespace kiln::cli
