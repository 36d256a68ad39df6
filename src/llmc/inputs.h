#pragma once

#include "io/hellaswag.h"
#include "io/log_file.h"
#include "llmc/checkpoint.h"
#include "llmc/options.h"

namespace kiln::llmc {

/// All that the flags name, opened and checked. Nothing is written until `open_log`.
class Inputs {
 public:
  explicit Inputs(Options flags);

  /// In fp32. A run in bf16 starts from weights that are rounded already, as llm.c's does.
  [[nodiscard]] Weights starting_weights(DType dtype) const;
  /// Null if there is no -o.
  [[nodiscard]] std::unique_ptr<LogFile> open_log();

  Options options;
  std::optional<SavedRun> resumed;
  Config config;
  Tokenizer tokenizer;
  std::vector<TokenStream> train_shards;
  std::vector<TokenStream> val_shards;  ///< Those that hold a whole micro-batch, or else all.
  std::vector<Question> hellaswag;
  int64_t steps = 0;

 private:
  void look_in_folder();
  [[nodiscard]] std::vector<TokenStream> open_shards(const std::string& pattern, const char* flag,
                                                     int64_t least_tokens) const;

  std::optional<FolderLock> lock_;
};

[[nodiscard]] int64_t total_tokens(const std::vector<TokenStream>& shards);

}  // namespace kiln::llmc
