#include "cli/flags.h"
#include "core/host_tensor.h"
#include "core/statistics.h"
#include "infer/generate.h"
#include "infer/loaded_model.h"
#include "lab/cost.h"
#include "lab/verify.h"
#include "settings/answer_settings.h"
#include "settings/lora_settings.h"
#include "system/json.h"

namespace kiln::cli {
namespace {

struct BenchDecodeFlags {
  RunModelFlags model{.model = "d12", .base = ""};
  int64_t batch = 1;
  int64_t prompt_tokens = 8;
  int64_t tokens = 256;
  int64_t repeats = 5;
  int64_t lora = 0;
  bool fp8_cache = false;
  lm::AnswerSettings answer{.temperature = 0, .top_k = 0, .top_p = 1};
  bool no_graph = false;
  ComputeFlags compute;
};

/// A step must read the cache, write any recurrent states, and read all weights but the tables that
/// it only looks a row up in and the experts that no token picks.
double bytes_of_a_step(const InferenceWeights& weights, const BenchDecodeFlags& flags,
                       DType cache) {
  const Config& config = weights.config();
  const int64_t mean_length = std::min(config.context, flags.prompt_tokens + flags.tokens / 2);
  int64_t cached = 0;
  int64_t state_bytes = 0;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const LayerSpec spec = config.layer(layer);
    if (spec.delta)
      state_bytes +=
          2 * spec.delta->value_heads * spec.delta->state_floats() * size_of(DType::kF32);
    const AttentionShape& shape = spec.attention.shape;
    cached += 2 * shape.kv_width() *
              (shape.window > 0 ? std::min(shape.window, mean_length) : mean_length);
  }
  const double read = static_cast<double>(config.parameter_count() - config.lookup_count()) -
                      config.idle_count(flags.batch);
  const auto head = static_cast<double>(config.vocab * config.channels);
  return (read - head) * weights.bytes_of(config.lora.quantization) +
         head * weights.bytes_of(weights.head_format()) +
         static_cast<double>(flags.batch * (cached * size_of(cache) + state_bytes));
}

int run_bench_decode(const BenchDecodeFlags& flags) {
  ModelSource model = flags.model.open();
  if (flags.lora > 0) {
    LoraSettings adapter;
    adapter.rank = flags.lora;
    adapter.quantize = model.quantization();
    adapter.apply_to(model);
  }
  const Config& config = model.config();
  const Compute compute = flags.compute.open_for_generation();
  const Tensor prompt =
      lab::random_tokens({flags.prompt_tokens}, config.vocab, Random(0, Purpose::kLab));
  GenerationSettings settings{flags.tokens, config.context, config.vocab,
                              SamplingDefaults(0).resolve(sampling_choice(flags.answer)).sampling};
  settings.samples = flags.batch;
  settings.shares_prompt = false;  // Shared pages would be read once for all samples.
  settings.graph = !flags.no_graph;
  settings.fp8_cache = flags.fp8_cache;
  // This goes first, since copies can be slower for a while after a large model has been freed.
  const double copy_rate = lab::measure_copy_rate(*compute.backend);
  double prefill_ms = 0;
  const double rate =
      with_loaded_model(compute, model, [&](Executor& executor, const Weights& loaded) {
        std::vector<double> rates;
        for (int64_t i = 0; i < flags.repeats; ++i) {
          const Generation generation =
              generate(executor, loaded, elements<int32_t>(prompt), settings);
          if (executor.dry()) return 0.0;
          prefill_ms = 1000 * generation.prefill_seconds;
          rates.push_back(generation.tokens_per_second);
        }
        return median(rates);
      });
  const InferenceWeights weights(compute, model);
  const std::string_view storage = model.quantization() == Quantization::kNone
                                       ? to_string(weights.storage())
                                       : to_string(model.quantization());
  const double limit =
      static_cast<double>(flags.batch) * copy_rate /
      bytes_of_a_step(weights, flags, flags.fp8_cache ? DType::kE4M3 : compute.dtype);
  const std::string& device = compute.backend->info().name;
  if (flags.compute.json) {
    fmt::print("{}\n", to_line({{"device", device},
                                {"precision", to_string(compute.dtype)},
                                {"weights", storage},
                                {"prefill_ms", prefill_ms},
                                {"tokens_per_s", rate},
                                {"limit_tokens_per_s", limit}}));
  } else {
    fmt::print(
        "{} × {} new tokens on {} from {} weights: {:.1f} tokens/s, {:.0f}% of reading them and "
        "the cache at copy speed\n",
        flags.batch, flags.tokens, device, storage, rate, 100 * rate / limit);
  }
  return 0;
}

}  // namespace

void add_bench_decode(Command& bench) {
  const auto flags = std::make_shared<BenchDecodeFlags>();
  Command command = bench.add({"decode", "Time generation, after a random prompt",
                               "--model HuggingFaceTB/SmolLM2-135M --tokens 128"},
                              [flags] { return run_bench_decode(*flags); });
  command.section("The work");
  command.text("--model", flags->model.model, kModelHelp);
  flags->model.declare_quantize(command);
  command.number("--lora", flags->lora, {0, 1024}, "Give the model a new adapter of this rank");
  command.toggle("--fp8-cache", flags->fp8_cache, kFp8CacheHelp);
  command.number("--batch", flags->batch, {1, 4096}, "Samples side by side");
  command.number("--prompt-tokens", flags->prompt_tokens, kExtent, "The prompt's length");
  command.number("--tokens", flags->tokens, kExtent, "New tokens for each sample");
  command.number("--repeats", flags->repeats, kPositive, "Runs to take the median of");
  const SettingsTable sampling =
      rows_named(table_of(flags->answer), {"--temperature", "--top-k", "--top-p"});
  // The benchmark takes no default from the model.
  for (const Setting& row : sampling)
    command.settings_here({row.says(row.help.substr(0, row.help.find(". Default")))});
  command.section(kDeviceHeading);
  command.toggle("--no-graph", flags->no_graph, kNoGraphHelp);
  flags->compute.declare(command);
}

}  // namespace kiln::cli
