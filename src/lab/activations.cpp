// The kernel verification file: a header, the input ids, then each forward kernel's output in fp32.

#include "core/check.h"
#include "core/host_tensor.h"
#include "lab/verify.h"
#include "model/transformer.h"
#include "ops/attention.h"
#include "ops/embedding.h"
#include "ops/gelu.h"
#include "ops/matmul.h"

namespace kiln::lab {
namespace {

constexpr int32_t kMagic = 20250211;
constexpr int32_t kVersion = 1;
constexpr int64_t kRecordsPerLayer = 10;
// Sizes in units of B·T·C values.
constexpr int64_t kUnitsPerLayer = 18;
constexpr int64_t kEncoderPadding = 3;

/// An output that the file has a record for.
struct Output {
  std::string_view kernel;
  Tensor tensor;
  /// For the second output of a fused op: what makes it from the first.
  std::optional<Op> from_first{};
};

std::vector<Output> outputs_of(const Op& any) {
  if (const auto* op = any.get_if<Embedding>()) return {{"encoder", op->y}};
  if (const auto* op = any.get_if<Matmul>()) return {{"matmul", op->y}};
  if (const auto* op = any.get_if<Attention>()) return {{"attention", op->y}};
  if (const auto* op = any.get_if<Gelu>()) return {{"gelu", op->y}};
  if (const auto* op = any.get_if<MatmulGelu>()) {
    return {{"matmul", op->pre}, {"gelu", op->y, Gelu{op->pre, op->y}}};
  }
  if (any.name() != LayerNorm::kName)
    fail("a kernel verification file has no record for {}", any.name());
  const auto& op = any.get<LayerNorm>();
  if (!op.branch) return {{"layernorm", op.y}};
  return {{"residual", op.sum},
          {"layernorm", op.y,
           LayerNorm{op.sum, {}, op.weight, op.bias, {}, op.y, op.mean, op.rstd, op.epsilon}}};
}

class Checker final : public Observer {
 public:
  Checker(const Compute& compute, Tensor records, int64_t padding, int64_t layers)
      : plain_(*compute.backend, *compute.backend, compute.options),
        records_(std::move(records)),
        padding_(padding),
        layers_(layers) {}

  void observe(const Op& op, std::string_view variant, const std::function<void()>& run) override {
    run();
    Backend& backend = plain_.backend();
    for (const Output& output : outputs_of(op)) {
      // A fault in the first half of a fused kernel must not count against the second.
      if (output.from_first && !findings_.back().comparison.passed) plain_.run(*output.from_first);
      const Tensor expected = records_.slice(offset_, output.tensor.size());
      offset_ += expected.size() + (findings_.empty() ? padding_ : 0);
      const int64_t layer = findings_.empty() ? -1 : (std::ssize(findings_) - 1) / kRecordsPerLayer;
      findings_.push_back({layer < layers_ ? layer : -1, std::string(output.kernel),
                           std::string(variant),
                           compare_as_recorded(backend.download(output.tensor), expected)});
      backend.upload(expected, output.tensor);
    }
  }

  [[nodiscard]] const Findings& findings() const { return findings_; }

 private:
  Executor plain_;
  Tensor records_;
  int64_t padding_, layers_;
  int64_t offset_ = 0;
  Findings findings_;
};

class Recorder final : public Observer {
 public:
  Recorder(Backend& backend, FileWriter& writer) : backend_(backend), writer_(writer) {}

  void observe(const Op& op, std::string_view /*variant*/,
               const std::function<void()>& run) override {
    run();
    for (const Output& output : outputs_of(op)) {
      writer_.write(backend_.download(output.tensor));
      if (output.kernel == "encoder") {
        writer_.write(host_tensor({kEncoderPadding, output.tensor.size()}));
      }
    }
  }

 private:
  Backend& backend_;
  FileWriter& writer_;
};

void check_model(const Config& config) {
  if (!config.is_plain_gpt2())
    reject("a kernel verification file is for plain GPT-2, and not {}", to_string(config));
}

void run_forward(Compute compute, Observer& observer, const WeightSource& host,
                 const Tensor& tokens) {
  compute.options.observer = &observer;
  const auto pass = [&](Executor& executor) {
    const Weights weights = load_weights(executor, host, compute.dtype);
    const Tensor on_device = executor.allocate(tokens.shape(), DType::kI32);
    executor.upload(tokens, on_device);
    std::ignore = hidden_states(executor, weights, {on_device});
  };
  Workspace workspace(compute, plan_bytes(compute, pass));
  pass(workspace.executor());
}

}  // namespace

Findings verify_activations(const Compute& compute, const WeightSource& host, const Path& path) {
  const Config& config = host.config;
  check_model(config);
  const MappedFile file(path);
  const LlmcHeader header = LlmcHeader::read(file, kMagic, "a kernel verification file");
  if (header.version() != kVersion) {
    reject("{} has version {}; expected {}", file.name(), header.version(), kVersion);
  }
  const Shape shape = batch_shape_in(file, header, config);
  const int64_t body = LlmcHeader::kBytes + 4 * shape.size();
  const int64_t unit = shape.size() * config.channels;
  const int64_t compact = body + 4 * unit * (kUnitsPerLayer * config.layers + 2);
  const int64_t padded = compact + 4 * unit * kEncoderPadding;
  if (file.size() != compact && file.size() != padded) {
    reject(
        "{} is cut short or belongs to another model: for B={}, T={}, {} layers and {} channels, "
        "expected {} bytes (padded) or {} (compact), found {}",
        file.name(), shape[0], shape[1], config.layers, config.channels, padded, compact,
        file.size());
  }
  Checker checker(compute, file.view(body, {(file.size() - body) / 4}, DType::kF32),
                  (file.size() - compact) / 4, config.layers);
  run_forward(compute, checker, host, tokens_in(file, LlmcHeader::kBytes, shape, config));
  return checker.findings();
}

void write_activations(const Compute& compute, const WeightSource& host, int64_t batch, int64_t seq,
                       uint64_t seed, const Path& path) {
  check_model(host.config);
  const Tensor tokens = random_tokens({batch, seq}, host.config.vocab, Random(seed, Purpose::kLab));
  FileWriter writer(path);
  writer.write(
      LlmcHeader{{kMagic, kVersion, static_cast<int32_t>(batch), static_cast<int32_t>(seq)}}
          .bytes());
  writer.write(tokens);
  Recorder recorder(*compute.backend, writer);
  run_forward(compute, recorder, host, tokens);
  writer.commit();
}

}  // namespace kiln::lab
