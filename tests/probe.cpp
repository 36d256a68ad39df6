// Runs a model on given rows and writes all that the PyTorch oracle compares.
//
//   kiln_probe cpu|cudnn|no-cudnn fp32|bf16 adamw|muon EPSILON FOLDER...
//
// Each folder has a `model` and `rows.safetensors`, and gets `results.safetensors`. The rows are
// "tokens" and "targets", each (steps · B, T). The first B rows give the logits, losses and
// gradients. Then each B rows give one optimizer step.

#include <cstdio>

#include "core/host_tensor.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "formats/hf_model.h"
#include "formats/model_source.h"
#include "lab/whole_pass.h"
#include "system/log.h"
#include "train/loop/engine.h"

namespace kiln {
namespace {

constexpr int64_t kSteps = 10;
constexpr Schedule kSchedule{.decay = Decay::kConstant, .peak = 1e-3};

LazyTensor named(std::string name, const Tensor& tensor) {
  return {std::move(name), tensor.shape(), [tensor] { return tensor; }};
}

void probe(const Compute& compute, StepSettings settings, const Path& folder) {
  const WeightSource weights = ModelSource((folder / "model").string()).weights(0);
  const SafetensorsReader file({folder / "rows.safetensors"});
  const Tensor tokens = host_tensor(file.shape_of("tokens"), DType::kI32);
  const Tensor targets = host_tensor(tokens.shape(), DType::kI32);
  file.read("tokens", tokens);
  file.read("targets", targets);
  const int64_t batch = tokens.rows() / kSteps;

  const lab::WholePass pass =
      lab::run_whole_pass(compute, weights, {tokens.slice(0, batch), targets.slice(0, batch)});
  std::vector<LazyTensor> results = hf_tensors(pass.grads, "grad.");
  results.push_back(named("logits", pass.logits));
  results.push_back(named("losses", pass.losses));

  settings.batch = batch;
  settings.seq = tokens.cols();
  Engine engine(compute, weights, settings);
  const Tensor step_losses = host_tensor(tokens.shape());
  for (int64_t step = 0; step < kSteps; ++step) {
    engine.run(
        step + 1, [&](int64_t) { return Batch{tokens, targets}.slice(step * batch, batch); },
        kSchedule, [](const StepResult&) {});
    convert_on_host(compute.backend->download(engine.state().losses),
                    step_losses.slice(step * batch, batch));
  }
  results.push_back(named("step_losses", step_losses));
  for (LazyTensor& tensor : hf_tensors(engine.snapshot().weights(), "trained.")) {
    results.push_back(std::move(tensor));
  }
  std::erase_if(results,
                [](const LazyTensor& tensor) { return tensor.name.ends_with("layer_scalar"); });
  write_safetensors(results, folder / "results.safetensors");
}

void probe_all(const std::vector<std::string>& args) {
  const Compute compute{
      args.at(1) == "cpu" ? cpu::make_backend() : cuda::make_backend({args.at(1) == "cudnn"}),
      args.at(2) == "bf16" ? DType::kBF16 : DType::kF32};
  StepSettings settings{.adamw = {.epsilon = std::stof(args.at(4))}};
  if (args.at(3) == "muon") settings.muon = {.rate_factor = 1};
  for (const std::string& folder : std::span(args).subspan(5)) probe(compute, settings, folder);
}

}  // namespace
}  // namespace kiln

int main(int argc, char** argv) {
  kiln::log_to_stderr();
  try {
    kiln::probe_all({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln_probe: %s\n", error.what());
    return 1;
  }
}
