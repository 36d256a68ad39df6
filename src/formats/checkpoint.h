#pragma once

#include <map>
#include <optional>

#include "formats/adapter_base.h"
#include "formats/checksums.h"
#include "formats/hf_dtype.h"
#include "model/snapshot.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

inline constexpr std::string_view kStepPrefix = "step_";
inline constexpr const char* kTrainingStateName = "training_state.json";
inline constexpr const char* kOptimizerName = "optimizer.safetensors";

/// Writes a model and its tokenizer as a Hugging Face folder, which must not exist or be empty.
/// The folder takes its name only when it is whole and on the disk.
void write_model_folder(const WeightSource& weights, const Tokenizer& tokenizer, const Path& folder,
                        HfDtype dtype = HfDtype::kF32, const NamedTexts& files = {});

struct Checkpoint {
  Snapshot snapshot;
  std::string notes;   ///< The trainer's own, as a JSON object.
  AdapterBase base{};  ///< If the model has LoRA.
};

/// Writes such a folder, or a PEFT one for LoRA, with the training state and checksums in it too.
void write_checkpoint(const Checkpoint& checkpoint, const Tokenizer& tokenizer, const Path& folder);
/// As `write_checkpoint`, with no training state and with further files.
void write_model_copy(const WeightSource& weights, const AdapterBase& base,
                      const Tokenizer& tokenizer, const NamedTexts& files, const Path& folder);
/// Makes a second folder with the model that `source` has, without its training state. The files
/// are hard links. If `source` is gone or on another file system, `weights` and `tokenizer`, which
/// were opened from it, are written anew.
void link_model_copy(const Path& source, const WeightSource& weights, const Tokenizer& tokenizer,
                     const Path& folder);
/// Reads the tensors only when the snapshot is asked for them.
[[nodiscard]] Checkpoint read_checkpoint(const Path& folder);

enum class Need : uint8_t { kModel, kTrainingState };
/// What is wrong with the files that serve this need, by their checksums. A model needs no
/// checksums.
[[nodiscard]] std::optional<std::string> damage_in(const Path& folder, Need need);

/// Where a run keeps its checkpoint after `steps` steps.
[[nodiscard]] Path checkpoint_path(const Path& run, int64_t steps);
/// By step. An entry that has a checkpoint's name but none of its files is left out.
[[nodiscard]] std::map<int64_t, Path> checkpoints_in(const Path& run);
/// Warns of each damaged one that it passes over, and rejects a run that has only such.
[[nodiscard]] std::optional<Path> newest_whole_checkpoint(const Path& run, Need need);

}  // namespace kiln
