#include "lab/kernel_bench.h"

#include <algorithm>

#include "lab/reference.h"

namespace kiln::lab {
namespace {

Compute with_choice(Compute compute, const Op& op, const KernelTiming& choice) {
  compute.options.kernels[std::string(op.name())] = {choice.variant, choice.block_size};
  return compute;
}

std::vector<KernelTiming> candidates_for(Backend& backend, const Op& op,
                                         const KernelBenchSettings& settings) {
  std::vector<KernelTiming> candidates;
  const std::vector<std::string>& wanted = settings.variants;
  for (const Variant& variant : backend.variants()) {
    if (variant.op != op.name()) continue;
    if (!wanted.empty() && std::count(wanted.begin(), wanted.end(), variant.name) == 0) continue;
    const Fit fit = probe(backend, variant, op);
    if (!fit.accepts) continue;
    candidates.push_back({std::string(variant.name)});
    if (!fit.has_block_size || !settings.all_block_sizes) continue;
    for (const int size : kBlockSizes) candidates.push_back({std::string(variant.name), size});
  }
  return candidates;
}

void check_all(const Compute& compute, const Op& op, std::vector<KernelTiming>& candidates) {
  Backend& backend = *compute.backend;
  const Op before = host_copy(backend, op);
  const Op expected = expected_of(backend, op);
  for (KernelTiming& candidate : candidates) {
    upload_outputs(backend, op, before, true);
    poison_outputs(backend, op);
    Executor executor(backend, backend, with_choice(compute, op, candidate).options);
    executor.run(op);
    executor.join();
    candidate.check = compare_outputs(backend, op, expected, candidate.variant);
  }
}

/// Runs each of `copies` in turn, so that none finds its inputs in the cache.
double time_one(const Compute& compute, const std::vector<Op>& copies) {
  const auto work = [&](Executor& executor) {
    for (const Op& copy : copies) {
      executor.run(copy);
      executor.join();
    }
  };
  Workspace workspace(compute, std::max<int64_t>(plan_bytes(compute, work), 1));
  compute.backend->tune([&] { work(workspace.executor()); });
  const Replay replay = compute.backend->record([&] { work(workspace.executor()); });
  return median_milliseconds(*compute.backend, replay) / static_cast<double>(copies.size());
}

}  // namespace

Fit probe(Backend& backend, const Variant& variant, const Op& op) {
  Arena arena;
  Executor executor(backend, arena, {.dry = true});
  Call call(executor, Stream::kMain, true, 0);
  const bool accepts = variant.run(call, op);
  return {accepts, call.took_block_size()};
}

KernelReport bench_kernel(const Compute& compute, const Case& which,
                          const KernelBenchSettings& settings) {
  constexpr int64_t kCheckedTokens = 8192;
  constexpr double kMostCopies = 32;
  Backend& backend = *compute.backend;
  Executor maker(backend, backend);
  std::vector<Op> copies{which.make(maker, settings.shape)};
  KernelReport report{cost_of(backend, copies[0]), candidates_for(backend, copies[0], settings)};
  if (report.timings.empty()) return report;

  CaseShape checked = settings.shape;
  checked.batch = std::clamp<int64_t>(kCheckedTokens / checked.seq, 1, checked.batch);
  checked.layers = 1;
  check_all(compute, which.make(maker, checked), report.timings);

  // At least two, so that the gap between replays is a small share even of a large case's time.
  const double enough = 4 * static_cast<double>(backend.info().cache_bytes) / report.cost.bytes;
  while (static_cast<double>(copies.size()) < std::clamp(enough, 2.0, kMostCopies)) {
    copies.push_back(which.make(maker, settings.shape));
  }
  for (KernelTiming& timing : report.timings) {
    if (timing.check.passed)
      timing.milliseconds = time_one(with_choice(compute, copies[0], timing), copies);
  }
  return report;
}

}  // namespace kiln::lab
