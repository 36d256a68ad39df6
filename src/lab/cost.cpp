#include "lab/cost.h"

#include <set>

#include "core/host_tensor.h"
#include "core/statistics.h"
#include "lab/cases.h"
#include "ops/embedding.h"

namespace kiln::lab {
namespace {

/// Narrows an embedding to as many rows as there are distinct tokens.
void keep_used_rows(Backend& backend, const Tensor& tokens, Tensor& embedding) {
  const Tensor host = backend.download(tokens);
  const std::span<int32_t> ids = elements<int32_t>(host);
  embedding = embedding.slice(0, std::ssize(std::set<int32_t>(ids.begin(), ids.end())));
}

}  // namespace

Cost cost_of(Backend& backend, Op op) {
  if (auto* embedding = op.get_if<Embedding>())
    keep_used_rows(backend, embedding->tokens, embedding->wte);
  if (auto* backward = op.get_if<EmbeddingBackward>()) {
    if (backward->dwte) keep_used_rows(backend, backward->tokens, backward->dwte);
    backward->sorted = {};  // Only one variant needs this, so it is no input of the problem.
  }
  Cost cost{0, op.flops()};
  for (const Operand& operand : op.operands()) {
    const int passes = operand.access == Access::kUpdate ? 2 : 1;
    cost.in_fp8 = cost.in_fp8 || operand.name == "a_scale";
    cost.bytes += static_cast<double>(passes * operand.tensor->bytes());
  }
  return cost;
}

double median_milliseconds(Backend& backend, const std::function<void()>& work) {
  constexpr std::size_t kFewestRuns = 3;
  constexpr std::size_t kMostRuns = 15;
  constexpr double kEnoughMilliseconds = 30;

  const std::unique_ptr<Event> start = backend.make_event();
  const std::unique_ptr<Event> end = backend.make_event();
  std::vector<double> times;
  double total = 0;
  while (times.size() < kFewestRuns || (times.size() < kMostRuns && total < kEnoughMilliseconds)) {
    // An untimed run goes first, so that the timed one is queued by the time that it may start.
    if (backend.info().is_gpu || times.empty()) work();
    start->record(Stream::kMain);
    work();
    end->record(Stream::kMain);
    end->wait();
    total += times.emplace_back(end->milliseconds_since(*start));
  }
  return median(times);
}

double measure_copy_rate(Backend& backend) {
  const Shape bytes{backend.info().is_gpu ? int64_t{1} << 30 : int64_t{1} << 28};
  const Tensor from = backend.allocate(bytes, DType::kU8);
  const Tensor to = backend.allocate(bytes, DType::kU8);
  backend.fill_bytes(from, 0x5a);
  // Not from a graph, where a copy goes to the slower copy engine.
  return 2000 * static_cast<double>(bytes.size()) /
         median_milliseconds(backend, [&] { backend.copy(from, to); });
}

Ceilings measure_ceilings(const Compute& compute) {
  Backend& backend = *compute.backend;
  const bool gpu = backend.info().is_gpu;
  const double copy_rate = measure_copy_rate(backend);
  Executor executor(backend, backend);
  const int64_t side = gpu ? 16384 / size_of(compute.dtype) : 1536;
  const CaseShape shape{.batch = 1, .seq = side, .channels = side, .dtype = compute.dtype};

  Arena scratch(backend.allocate({gpu ? int64_t{1} << 30 : int64_t{1} << 28}, DType::kU8));
  Executor timed(backend, scratch);
  const auto rate_of = [&](const Case& which) {
    const Op square = which.make(executor, shape);
    timed.run(square);
    return 1000 * square.flops() /
           median_milliseconds(backend, backend.record([&] { timed.run(square); }));
  };
  const double rate = rate_of(cases_named("matmul").at(1));
  return {copy_rate, rate,
          backend.info().has_fp8 ? rate_of(cases_named("fp8_matmul").at(3)) : rate};
}

}  // namespace kiln::lab
