#include "lab/cost.h"

#include <set>

#include "core/host_tensor.h"
#include "core/statistics.h"
#include "lab/cases.h"
#include "ops/gemm.h"

namespace kiln::lab {
namespace {

double product(const Tensor& a, int64_t factor) {
  return 2 * static_cast<double>(a.size()) * static_cast<double>(factor);
}

double flops_of(const Fp8Product& factors) { return product(factors.a, factors.b.rows()); }

double flops_of(const AttentionBackward& op) { return 2.5 * product(op.y, op.y.shape()[1]); }

double flops_of(const Op& any) {
  if (const auto* op = std::get_if<Matmul>(&any)) return product(op->y, op->x.cols());
  if (const auto* op = std::get_if<DecodeMatmul>(&any)) return product(op->y, op->x.cols());
  if (const auto* op = std::get_if<DecodeModel>(&any))
    return product(op->x, 12 * op->x.cols() * std::ssize(op->blocks) + op->wte.rows());
  if (const auto* op = std::get_if<MatmulGelu>(&any)) return product(op->y, op->x.cols());
  if (const auto* op = std::get_if<MatmulInputGrad>(&any)) return product(op->dx, op->dy.cols());
  if (const auto* op = std::get_if<MatmulGeluBackward>(&any))
    return product(op->dpre, op->dy.cols());
  if (const auto* op = std::get_if<MatmulWeightGrad>(&any)) return product(op->x, op->dy.cols());
  if (const auto* op = std::get_if<HeadLoss>(&any)) return 3 * product(op->x, op->wte.rows());
  if (const auto* op = std::get_if<Fp8Matmul>(&any)) return flops_of(op->product);
  if (const auto* op = std::get_if<Fp8MatmulGelu>(&any)) return flops_of(op->product);
  if (const auto* op = std::get_if<Fp8MatmulGeluBackward>(&any)) return flops_of(op->product);
  if (const auto* op = std::get_if<Fp8AttentionBackward>(&any)) return flops_of(op->plain);
  if (const auto* op = std::get_if<Muon>(&any)) {
    const int64_t side = std::min(op->rows, op->cols);
    return 2.0 * 5 *
           static_cast<double>(op->master.rows() * side * (2 * op->rows * op->cols + side * side));
  }
  // Attention has two matmuls forward and five backward, and the causal mask halves each.
  if (const auto* op = std::get_if<Attention>(&any)) return product(op->y, op->y.shape()[1]);
  if (const auto* op = std::get_if<AttentionBackward>(&any)) return flops_of(*op);
  return 0;
}

/// Narrows an embedding to as many rows as there are distinct tokens.
void keep_used_rows(Backend& backend, const Tensor& tokens, Tensor& embedding) {
  const Tensor host = backend.download(tokens);
  const std::span<int32_t> ids = elements<int32_t>(host);
  embedding = embedding.slice(0, std::ssize(std::set<int32_t>(ids.begin(), ids.end())));
}

}  // namespace

Cost cost_of(Backend& backend, Op op) {
  if (auto* encoder = std::get_if<Embedding>(&op))
    keep_used_rows(backend, encoder->tokens, encoder->wte);
  if (auto* backward = std::get_if<EmbeddingBackward>(&op)) {
    keep_used_rows(backend, backward->tokens, backward->dwte);
    backward->sorted = {};  // A means of one variant, and no input of the problem.
  }
  const auto* classifier = std::get_if<CrossEntropy>(&op);
  // These update a tensor in name, but in the main only read it or only write it.
  const bool one_way =
      (classifier != nullptr && classifier->scale == 0) || std::holds_alternative<FillCache>(op) ||
      std::holds_alternative<DecodeAttention>(op) || std::holds_alternative<DecodeModel>(op);
  Cost cost{0, flops_of(op)};
  for (const Operand& operand : operands_of(op)) {
    const int passes = operand.access == Access::kUpdate && !one_way ? 2 : 1;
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
    return 1000 * flops_of(square) /
           median_milliseconds(backend, backend.record([&] { timed.run(square); }));
  };
  const double rate = rate_of(cases_named("matmul").at(1));
  return {copy_rate, rate,
          backend.info().has_fp8 ? rate_of(cases_named("fp8_matmul").at(3)) : rate};
}

}  // namespace kiln::lab
