#pragma once

#include "data/hellaswag.h"
#include "distributed/process_group.h"
#include "llmc/checkpoint.h"
#include "llmc/options.h"
#include "system/log_file.h"

namespace kiln::llmc {

/// All that the flags name, opened, checked and compared between the ranks. Nothing is written
/// until `open_log`.
class Inputs {
 public:
  Inputs(Options flags, distributed::ProcessGroup ranks);

  /// A run in bf16 starts from weights that are rounded already, as llm.c's does.
  [[nodiscard]] WeightSource starting_weights(DType dtype) const;
  /// Null if there is no -o, and on all ranks but the first.
  [[nodiscard]] std::unique_ptr<LogFile> open_log();

  Options options;
  distributed::ProcessGroup group;
  std::optional<SavedRun> resumed;
  Config config;
  Tokenizer tokenizer;
  std::vector<TokenStream> train_shards;
  std::vector<TokenStream>
      val_shards;  ///< The shards that hold a micro-batch for each rank, or else all.
  std::vector<Question> hellaswag;
  int64_t steps = 0;
  StateLayout layout;

 private:
  void look_in_folder();
  void compare_with_other_ranks() const;
  [[nodiscard]] std::vector<TokenStream> open_shards(const std::string& pattern, const char* flag,
                                                     int64_t least_tokens) const;

  std::optional<FolderLock> lock_;
};

[[nodiscard]] int64_t total_tokens(const std::vector<TokenStream>& shards);

}  // namespace kiln::llmc
