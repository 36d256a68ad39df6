#include "lab/verify.h"

#include "core/check.h"
#include "core/host_tensor.h"
#include "lab/reference.h"
#include "model/transformer.h"

namespace kiln::lab {
namespace {

class AgainstReference final : public Observer {
 public:
  AgainstReference(Backend& backend, Findings& findings) : backend_(backend), findings_(findings) {}

  void pause(bool paused) { paused_ = paused; }
  void enter_layer(int64_t layer) override { layer_ = layer; }

  void observe(const Op& op, std::string_view variant, const std::function<void()>& run) override {
    if (paused_) {
      run();
      return;
    }
    const Op expected = expected_of(backend_, op);
    run();
    findings_.push_back({layer_, std::string(op.name()), std::string(variant),
                         compare_outputs(backend_, op, expected, variant)});
    upload_outputs(backend_, op, expected);
  }

 private:
  Backend& backend_;
  Findings& findings_;
  int64_t layer_ = -1;
  bool paused_ = false;
};

}  // namespace

Findings verify_kernels(Compute compute, const WeightSource& host, int64_t batch, int64_t seq,
                        uint64_t seed) {
  Findings findings;
  AgainstReference observer(*compute.backend, findings);
  compute.options.observer = &observer;
  const Random random(seed, Purpose::kLab);
  const Batch rows{random_tokens({batch, seq}, host.config.vocab, random.fork(0)),
                   random_tokens({batch, seq}, host.config.vocab, random.fork(1))};
  const auto pass = [&](Executor& executor) {
    const Weights weights =
        load_weights(executor, host, compute.dtype, {.trains = all_trainable, .fp8 = compute.fp8});
    const Batch data = upload_batch(executor, rows, host.config);
    const Tensor losses = executor.allocate({batch, seq}, DType::kF32);
    // Until the scales are known, casts underflow, and there is nothing to compare.
    observer.pause(true);
    if (compute.fp8) calibrate_fp8(executor, weights, data, losses);
    observer.pause(false);
    compute_gradients(executor, weights, data, losses);
  };
  Workspace workspace(compute, plan_bytes(compute, pass));
  pass(workspace.executor());
  return findings;
}

Tensor random_tokens(const Shape& shape, int64_t vocab, Random random) {
  Tensor tokens = host_tensor(shape, DType::kI32);
  uint64_t index = 0;
  for (int32_t& id : elements<int32_t>(tokens))
    id = static_cast<int32_t>(random.bits(index++) % vocab);
  return tokens;
}

Shape batch_shape_in(const MappedFile& file, const LlmcHeader& header, const Config& config) {
  constexpr int64_t kMaxTokens = 1 << 24;
  const int64_t batch = header.words[2];
  const int64_t seq = header.words[3];
  if (batch < 1 || seq < 1 || seq > config.context || batch * seq > kMaxTokens) {
    reject("{} has B={} and T={}; expected T from 1 to the model's {}, and B·T from 1 to {}",
           file.name(), batch, seq, config.context, kMaxTokens);
  }
  return {batch, seq};
}

Tensor tokens_in(const MappedFile& file, int64_t offset, const Shape& shape, const Config& config) {
  Tensor tokens = file.view(offset, shape, DType::kI32);
  for (const int32_t id : elements<int32_t>(tokens)) {
    if (id < 0 || id >= config.vocab) {
      reject("{} has the token id {}; expected 0 to {}", file.name(), id, config.vocab - 1);
    }
  }
  return tokens;
}

}  // namespace kiln::lab
