#include "llmc/inputs.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/log.h"
#include "io/llmc_model.h"
#include "io/model_source.h"
#include "io/paths.h"
#include "llmc/descriptor.h"

namespace kiln::llmc {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerPath = "gpt2_tokenizer.bin";
constexpr const char* kHellaswagPath = "dev/data/hellaswag/hellaswag_val.bin";

bool names_file(const std::string& model) { return model.ends_with(".bin"); }

}  // namespace

Inputs::Inputs(Options flags) : options(std::move(flags)) {
  if (!options.out.empty() && fs::exists(options.out)) look_in_folder();
  if (resumed) {
    config = resumed->snapshot.config;
  } else {
    config = names_file(options.model) ? read_llmc_config(MappedFile(options.model))
                                       : config_of(options.model);
  }
  if (options.seq > config.context)
    reject("-t {}: the model's context is {} tokens", options.seq, config.context);

  const int64_t sample = options.batch * options.seq;
  train_shards = options.overfit != 0 ? open_shards(options.val_data, "-j", sample + 1)
                                      : open_shards(options.train_data, "-i", sample + 1);
  if (options.val_every > 0 && options.val_batches != 0)
    val_shards = open_shards(options.val_data, "-j", 2);
  const auto is_short = [&](const TokenStream& shard) { return shard.size() <= sample; };
  if (!std::all_of(val_shards.begin(), val_shards.end(), is_short))
    std::erase_if(val_shards, is_short);
  steps = options.steps >= 0 ? options.steps : total_tokens(train_shards) / options.tokens_per_step;
  if (steps == 0 && options.steps < 0) {
    reject("-d {}: the training data has only {} tokens; give -x to go over it more than once",
           options.tokens_per_step, total_tokens(train_shards));
  }

  tokenizer =
      fs::exists(kTokenizerPath) ? Tokenizer::read(kTokenizerPath) : Tokenizer(config.vocab);
  if (options.sample_every > 0 && !tokenizer.has_spellings())
    notice_once(fmt::format("there is no {}, so samples are printed as ids", kTokenizerPath));
  if (options.hellaswag != 0 && fs::exists(kHellaswagPath)) {
    hellaswag = read_hellaswag(kHellaswagPath, tokenizer, config);
  } else if (options.hellaswag != 0) {
    notice_once(fmt::format("there is no {}, so HellaSwag is skipped", kHellaswagPath));
  }
}

void Inputs::look_in_folder() {
  lock_.emplace(options.out);
  if (options.resume == 0 && has_checkpoint(options.out)) {
    reject("-o {}: it holds a run's checkpoints; go on with -y 1, or choose another folder",
           options.out);
  }
  resumed = newest_checkpoint(options.out);
  if (resumed && resumed->ranks != 1)
    reject("{} was saved by {} ranks, and this run has 1", resumed->source, resumed->ranks);
}

std::vector<TokenStream> Inputs::open_shards(const std::string& pattern, const char* flag,
                                             int64_t least_tokens) const {
  const std::vector<Path> paths = expand_paths({pattern}, flag);
  std::vector<TokenStream> shards;
  for (const Path& path : paths) {
    const TokenStream& shard = shards.emplace_back(MappedFile(path), config.vocab);
    if (shard.size() < least_tokens)
      reject("{} {}: it has {} tokens, and needs at least {}", flag, path.string(), shard.size(),
             least_tokens);
    shard.check_opening(TokenStream::kCheckedAtOnce / std::ssize(paths));
  }
  return shards;
}

Weights Inputs::starting_weights(DType dtype) const {
  if (resumed) return resumed->snapshot.part(Snapshot::Part::kMaster);
  Weights weights =
      names_file(options.model) ? ModelSource(options.model).weights(0) : initial_weights(config);
  convert_on_host(with_dtype(weights.flat, dtype), weights.flat);
  return weights;
}

std::unique_ptr<LogFile> Inputs::open_log() {
  if (options.out.empty()) return nullptr;
  if (!lock_) lock_.emplace(options.out);
  const Path path = Path(options.out) / "main.log";
  if (options.resume == 0) write_file(path, "");
  return std::make_unique<LogFile>(path);
}

int64_t total_tokens(const std::vector<TokenStream>& shards) {
  int64_t total = 0;
  for (const TokenStream& shard : shards) total += shard.size();
  return total;
}

}  // namespace kiln::llmc
