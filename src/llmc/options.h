#pragma once

#include <string>
#include <vector>

#include "distributed/launch.h"

namespace kiln::llmc {

/// llm.c's flags, with its defaults. The table in options.cpp gives each member's flag.
struct Options {
  std::string train_data = "dev/data/tinyshakespeare/tiny_shakespeare_train.bin";
  std::string val_data = "dev/data/tinyshakespeare/tiny_shakespeare_val.bin";
  std::string model = "gpt2_124M_bf16.bin";
  std::string out;
  int64_t resume = 0;
  int64_t save_every = 0, keep = 0, keep_every = 0;
  int64_t batch = 4, seq = 1024, tokens_per_step = -1, steps = -1;
  std::string schedule = "cosine";
  double learning_rate = 3e-4, final_fraction = 1, weight_decay = 0;
  int64_t warmup = 0;
  double loss_z = 0, norm_z = 0;
  int64_t val_every = 20, val_batches = 20, sample_every = 20, sample_length = 64, hellaswag = 0;
  int64_t overfit = 0, tf32 = 1, master_weights = 1, gelu_fusion = -1, recompute = 1,
          zero_stage = 0;
  int64_t gpu_log_every = -1;
  std::string rendezvous = "mpi", server, shared_folder;
  int64_t ranks = 1, rank = 0, gpus_per_node = 8;
  // llm.c has no flags for these two: it builds another program for each.
  std::string device = "auto", precision = "auto";
  double rank_timeout = distributed::kDefaultTimeout;
};

[[nodiscard]] Options parse_options(const std::vector<std::string>& arguments);
/// Says how the ranks find each other, from the -p flags. With -pi mpi it reads the environment, so
/// srun and RANK work too.
[[nodiscard]] distributed::Launch launch_of(const Options& options);
/// Fills in the default of -d, and rejects a value that does not give each rank whole
/// micro-batches.
void resolve_step_size(Options& options, int ranks);
/// Returns the flags that must be the same on all ranks, with their values.
[[nodiscard]] std::vector<std::pair<std::string, std::string>> common_flags(const Options& options);
[[nodiscard]] std::string usage();

}  // namespace kiln::llmc
