#include "llmc/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <variant>

#include "core/check.h"
#include "core/parse.h"

namespace kiln::llmc {
namespace {

struct Flag {
  std::string_view name;
  std::variant<std::string Options::*, int64_t Options::*, double Options::*> member;
  std::string_view help;
  double low = 0, high = INT32_MAX;
  std::vector<std::string_view> choices{};
};

const std::vector<Flag>& flags() {
  using O = Options;
  constexpr double kExtent = 1 << 20;
  static const std::vector<Flag> all{
      {"-i", &O::train_data, "Training shards, as a glob"},
      {"-j", &O::val_data, "Validation shards"},
      {"-e", &O::model, "A .bin checkpoint, or d12, gpt3:c768 and the like"},
      {"-o", &O::out, "The folder for main.log and checkpoints"},
      {"-y", &O::resume, "1 resumes from the folder's newest checkpoint", 0, 1},
      {"-n", &O::save_every, "Steps between checkpoints; 0 for none"},
      {"-nk", &O::keep, "The latest checkpoints that stay; 0 for all"},
      {"-nm", &O::keep_every, "Multiples of this step stay too"},
      {"-b", &O::batch, "Rows in a micro-batch", 1, kExtent},
      {"-t", &O::seq, "Tokens in a row", 1, kExtent},
      {"-d", &O::tokens_per_step, "Tokens in a step; -1 for one micro-batch on each rank", -1},
      {"-x", &O::steps, "Steps; -1 for one pass over the data", -1},
      {"-k", &O::schedule, "The schedule", 0, 0, {"cosine", "linear", "wsd", "constant"}},
      {"-l", &O::learning_rate, "The peak learning rate", 0, 1e30},
      {"-u", &O::warmup, "Warm-up steps"},
      {"-q", &O::final_fraction, "The final rate, as a share of the peak"},
      {"-c", &O::weight_decay, "Weight decay"},
      {"-sl", &O::loss_z, "Skip a step whose loss has a higher z-score; 0 for none"},
      {"-sg", &O::norm_z, "The same for the gradient's norm"},
      {"-v", &O::val_every, "Steps between validations; 0 for none"},
      {"-m", &O::val_batches, "Micro-batches for each rank to validate on; -1 for all", -1},
      {"-s", &O::sample_every, "Steps between samples; 0 for none"},
      {"-g", &O::sample_length, "A sample's tokens, with the opening end-of-text", 0, kExtent},
      {"-h", &O::hellaswag, "1 scores dev/data/hellaswag/hellaswag_val.bin", 0, 1},
      {"-a", &O::overfit, "1 trains on the start of -j, again and again", 0, 1},
      {"-f", &O::tf32, "No effect: fp32 is always true fp32", 0, 1},
      {"-w", &O::master_weights, "0 leaves the master weights out of state files", 0, 1},
      {"-ge", &O::gelu_fusion, "No effect: GELU is always fused", -1, 2},
      {"-r", &O::recompute, "From 1 on, recompute as much as it takes to fit", 0, 2},
      {"-z", &O::zero_stage, "1 splits the state files among the ranks"},
      {"-lg", &O::gpu_log_every, "Steps between lines on the GPU's load; -1 for none", -1},
      {"-pi", &O::rendezvous, "How ranks meet", 0, 0, {"mpi", "tcp", "fs"}},
      {"-ps", &O::server, "The server's address, for tcp"},
      {"-pf", &O::shared_folder, "A shared folder, for fs"},
      {"-pn", &O::ranks, "The number of ranks, for tcp and fs", 1, distributed::kMostRanks},
      {"-pr", &O::rank, "This rank"},
      {"-pg", &O::gpus_per_node, "GPUs on each machine", 1},
      {"--device", &O::device, "Where to run", 0, 0, {"auto", "cpu", "cuda"}},
      {"--precision", &O::precision, "auto is bf16 on a GPU", 0, 0, {"auto", "fp32", "bf16"}},
      {"--rank-timeout", &O::rank_timeout, "Seconds after which a rank counts as hung", 1, 1e6},
  };
  return all;
}

/// As in llm.c, most one-letter flags ignore a second letter: scripts write -bs for -b.
const Flag& flag_named(const std::string& word) {
  const bool may_shorten =
      word.size() == 3 && std::string_view("lnps").find(word[1]) == std::string_view::npos;
  for (const std::string& name : {word, may_shorten ? word.substr(0, 2) : word}) {
    const auto found = std::find_if(flags().begin(), flags().end(),
                                    [&](const Flag& flag) { return flag.name == name; });
    if (found != flags().end()) return *found;
  }
  reject("{} is not one of llm.c's flags\n\n{}", word, usage());
}

void read_value(const Flag& flag, const std::string& text, std::string& value) {
  if (!flag.choices.empty() && std::count(flag.choices.begin(), flag.choices.end(), text) == 0) {
    reject("{} {}: expected one of {}", flag.name, text, fmt::join(flag.choices, ", "));
  }
  value = text;
}

/// Rejects text that is not a number. llm.c reads it as 0, which hides typing errors.
template <class T>
void read_value(const Flag& flag, const std::string& text, T& value) {
  const std::optional<double> number = parse_exactly<double>(text);
  if (!number || std::isnan(*number) || *number < flag.low || *number > flag.high ||
      static_cast<double>(static_cast<T>(*number)) != *number) {
    reject("{} {}: expected {} from {} to {}", flag.name, text,
           std::is_integral_v<T> ? "a whole number" : "a number", flag.low, flag.high);
  }
  value = static_cast<T>(*number);
}

std::string value_of(const Flag& flag, const Options& options) {
  return std::visit([&](auto member) { return fmt::format("{}", options.*member); }, flag.member);
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments) {
  Options options;
  std::map<std::string, std::string> given;
  for (std::size_t i = 0; i < arguments.size(); i += 2) {
    const Flag& flag = flag_named(arguments[i]);
    if (i + 1 == arguments.size()) reject("{} needs a value\n\n{}", arguments[i], usage());
    if (std::ranges::count(flags(), arguments[i + 1], &Flag::name) > 0)
      reject("{} needs a value, and the flag {} follows it", arguments[i], arguments[i + 1]);
    const std::string& first = given.emplace(flag.name, arguments[i + 1]).first->second;
    if (first != arguments[i + 1])
      reject("{} is given twice, as {} and {}; give it once", flag.name, first, arguments[i + 1]);
    std::visit([&](auto member) { read_value(flag, arguments[i + 1], options.*member); },
               flag.member);
  }
  if (options.out.empty() && options.resume != 0)
    reject("-y 1 needs -o, the folder to resume from");
  return options;
}

distributed::Launch launch_of(const Options& options) {
  constexpr int kLlmcPort = 12345;
  const bool by_tcp = options.rendezvous == "tcp";
  distributed::Launch launch;
  if (options.rendezvous == "mpi") {
    launch = distributed::launch_from_environment();
  } else if (options.rank >= options.ranks) {
    reject("-pr {}: expected a rank below -pn {}", options.rank, options.ranks);
  } else if (options.ranks > 1) {
    if ((by_tcp ? options.server : options.shared_folder).empty())
      reject("-pi {} needs {}", options.rendezvous,
             by_tcp ? "-ps, rank 0's address" : "-pf, a shared folder");
    const char* own_host = options.ranks <= options.gpus_per_node ? distributed::kLoopback : "";
    launch = {by_tcp ? distributed::Launch::Way::kAddress : distributed::Launch::Way::kFolder,
              static_cast<int>(options.rank),
              static_cast<int>(options.ranks),
              static_cast<int>(options.rank % options.gpus_per_node),
              by_tcp ? options.server : own_host,
              distributed::master_port(kLlmcPort),
              options.shared_folder};
  }
  launch.timeout = options.rank_timeout;
  return launch;
}

void resolve_step_size(Options& options, int ranks) {
  const int64_t round = options.batch * options.seq * ranks;
  if (options.tokens_per_step == -1) options.tokens_per_step = round;
  if (options.tokens_per_step == 0 || options.tokens_per_step % round != 0) {
    reject("-d {}: expected a multiple of -b × -t{} = {}", options.tokens_per_step,
           ranks > 1 ? fmt::format(" × {} ranks", ranks) : "", round);
  }
}

std::vector<std::pair<std::string, std::string>> common_flags(const Options& options) {
  // Paths may differ from machine to machine, so what they hold is compared instead.
  const std::set<std::string_view> own{"-i", "-j", "-e", "-o", "--rank-timeout"};
  std::vector<std::pair<std::string, std::string>> values{
      {"-o", options.out.empty() ? "none" : "a folder"}};
  for (const Flag& flag : flags()) {
    if (!own.contains(flag.name) && !flag.name.starts_with("-p"))
      values.emplace_back(flag.name, value_of(flag, options));
  }
  return values;
}

std::string usage() {
  std::string text =
      "Train by llm.c's flags. For example:\n\n"
      "  kiln llmc -i train.bin -j val.bin -e d12 -b 4 -t 1024\n\n"
      "Usage: train_gpt2cu [-FLAG VALUE]..., or kiln llmc [-FLAG VALUE]...\n";
  const Options defaults;
  for (const Flag& flag : flags()) {
    const std::string value = value_of(flag, defaults);
    text += fmt::format("  {:<16}{}{}\n", flag.name, flag.help,
                        value.empty() ? "" : " [" + value + "]");
  }
  return text;
}

}  // namespace kiln::llmc
