#include "llmc/inputs.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "data/paths.h"
#include "formats/llmc_model.h"
#include "formats/model_source.h"
#include "llmc/descriptor.h"
#include "system/log.h"

namespace kiln::llmc {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerPath = "gpt2_tokenizer.bin";
constexpr const char* kHellaswagPath = "dev/data/hellaswag/hellaswag_val.bin";

bool names_file(const std::string& model) { return model.ends_with(".bin"); }

/// From each shard's size and the opening that has been read already. There may be thousands.
std::string identity_of(const std::vector<TokenStream>& shards) {
  uint32_t checksum = 0;
  for (const TokenStream& shard : shards) {
    const int64_t opening = TokenStream::kCheckedAtOnce / std::ssize(shards);
    const std::array<int64_t, 2> marks{
        shard.size(), shard.slice(0, std::min(shard.size(), opening)).fingerprint()};
    checksum = crc32_of(bytes_of(std::span(marks)), checksum);
  }
  return fmt::format("{} tokens in {} shards with the checksum {:08x}", total_tokens(shards),
                     shards.size(), checksum);
}

}  // namespace

Inputs::Inputs(Options flags, distributed::ProcessGroup ranks)
    : options(std::move(flags)), group(std::move(ranks)) {
  group.require_same(common_flags(options));
  resolve_step_size(options, group.ranks());
  if (!options.out.empty() && fs::exists(options.out)) look_in_folder();
  if (resumed) {
    config = resumed->snapshot.config();
  } else {
    config = names_file(options.model) ? open_llmc_model(MappedFile(options.model)).config
                                       : config_of(options.model);
  }
  if (options.seq > config.context)
    reject("-t {}: the model's context is {} tokens", options.seq, config.context);

  const int64_t sample = options.batch * options.seq * group.ranks();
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
  if (options.sample_every > 0 && !tokenizer.has_token_bytes())
    notice_once(fmt::format("there is no {}, so samples are printed as ids", kTokenizerPath));
  if (options.hellaswag != 0 && fs::exists(kHellaswagPath)) {
    hellaswag = read_hellaswag(kHellaswagPath, tokenizer, config);
  } else if (options.hellaswag != 0) {
    notice_once(fmt::format("there is no {}, so HellaSwag is skipped", kHellaswagPath));
  }
  layout = {options.master_weights != 0,
            options.zero_stage == 1 && splits_evenly(config, group.ranks())};
  if (group.ranks() == 1) return;
  if (options.zero_stage != 0 && !layout.is_split) {
    notice_once(
        "state files are written as for -z 0: only -z 1 splits them, and only if the ranks divide "
        "the channels");
  }
  compare_with_other_ranks();
}

void Inputs::compare_with_other_ranks() const {
  std::string start = options.model;
  if (resumed) {
    start =
        fmt::format("step {} with the checksum {:08x}", resumed->snapshot.steps, resumed->checksum);
  } else if (names_file(options.model)) {
    start =
        fmt::format("a file with the checksum {:08x}", crc32_of(MappedFile(options.model).text()));
  }
  group.require_same({{"the checkpoint to resume", resumed ? start : "none"},
                      {"the starting weights (-e)", start},
                      {"the training data (-i)", identity_of(train_shards)},
                      {"the validation data (-j)", identity_of(val_shards)},
                      {"the HellaSwag file", identity_of(hellaswag)}});
}

void Inputs::look_in_folder() {
  if (group.is_root()) lock_.emplace(options.out);
  if (options.resume == 0 && has_checkpoint(options.out)) {
    reject("-o {}: it holds a run's checkpoints; go on with -y 1, or choose another folder",
           options.out);
  }
  resumed = newest_checkpoint(options.out, group.rank(), group.ranks());
  if (resumed && resumed->ranks != group.ranks())
    reject("{} was saved by {} ranks, and this run has {}", resumed->source, resumed->ranks,
           group.ranks());
}

std::vector<TokenStream> Inputs::open_shards(const std::string& pattern, const char* flag,
                                             int64_t least_tokens) const {
  // As in llm.c, ** is no more than *.
  const std::vector<Path> paths = flattened(expand_each({pattern}, flag, {.deep_globs = false}));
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

WeightSource Inputs::starting_weights(DType dtype) const {
  if (resumed) return resumed->snapshot.weights();
  WeightSource weights =
      names_file(options.model) ? ModelSource(options.model).weights(0) : initial_weights(config);
  weights.read = [read = weights.read, dtype](const Parameter& parameter) {
    return with_dtype(read(parameter), dtype);
  };
  return weights;
}

std::unique_ptr<LogFile> Inputs::open_log() {
  if (options.out.empty() || !group.is_root()) return nullptr;
  if (!lock_) lock_.emplace(options.out);
  // A run of no steps saves step 0.
  const int64_t start = resumed ? resumed->snapshot.steps : std::min<int64_t>(steps - 1, 0);
  check_names_are_free(options.out, start, steps);
  const Path path = Path(options.out) / "main.log";
  // Each line of the log starts with its step, as in "s:1 trl:10.9".
  if (fs::exists(path) && !fs::is_empty(path) && !MappedFile(path).text().starts_with("s:"))
    reject("-o {}: it has the main.log of another program", options.out);
  if (options.resume == 0) write_file(path, "");
  return std::make_unique<LogFile>(path);
}

int64_t total_tokens(const std::vector<TokenStream>& shards) {
  int64_t total = 0;
  for (const TokenStream& shard : shards) total += shard.size();
  return total;
}

}  // namespace kiln::llmc
