#pragma once

// Flags that several commands share.

#include "cli/command.h"
#include "cli/text_flags.h"
#include "train/fit.h"

namespace kiln::cli {

inline constexpr const char* kModelHelp =
    "A preset (d12), a shape (layers=2,heads=2,channels=64,context=64), an llm.c .bin, a Hugging "
    "Face folder or id (openai-community/gpt2), or a run directory";

inline constexpr const char* kNoGraphHelp = "Launch each kernel instead of replaying a CUDA graph";

struct ComputeFlags {
  std::string device = "auto";
  std::string precision = "auto";
  std::vector<std::string> kernels;
  std::string tuning;
  bool tuning_if_it_suits = false;
  bool no_cudnn = false;
  bool one_stream = false;
  bool json = false;

  void declare(Command& command);
  /// `automatic` is what --precision auto means on a GPU.
  [[nodiscard]] Compute open(DType automatic = DType::kBF16) const;
  /// The same on this rank's own GPU, and joined to the other ranks.
  [[nodiscard]] Compute open(const distributed::ProcessGroup& group) const;
};

void declare_sampling(Command& command, Sampling& sampling);

/// --seq, checked against the model; by default its context, up to `usual`.
[[nodiscard]] int64_t resolve_seq(std::optional<int64_t> seq, const Config& config,
                                  int64_t usual = 1024);

/// What decides a training step's work.
struct StepFlags {
  std::string model = "d12";
  std::vector<std::string> data;
  TextFlags text;
  std::string batch = "4";
  std::optional<int64_t> seq, tokens_per_step;
  float dropout = 0;
  std::string recompute = "none";
  std::string optimizer = "adamw";
  MuonSettings muon;
  int64_t seed = 0;
  bool no_graph = false;

  void declare(Command& command);
  /// All but the batch's size.
  [[nodiscard]] StepSettings settings(const Config& config) const;
  /// --batch, or nothing for auto.
  [[nodiscard]] std::optional<int64_t> asked_batch() const;
  /// Adds the batch's size, the same on all ranks, or says what would fit.
  [[nodiscard]] StepSettings fit(const Compute& compute, const Config& config,
                                 const StepSettings& settings, const BytesFor& bytes_for,
                                 const distributed::ProcessGroup& group = {}) const;
};

}  // namespace kiln::cli
