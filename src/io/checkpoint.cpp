#include "io/checkpoint.h"

#include <unistd.h>

#include "core/check.h"
#include "io/hf_model.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step_";

bool is_checkpoint_name(const std::string& name) {
  return name.starts_with(kStepPrefix) && name.size() > kStepPrefix.size() &&
         name.find_first_not_of("0123456789", kStepPrefix.size()) == std::string::npos;
}

}  // namespace

bool is_taken(const Path& path) {
  return fs::exists(path) && !(fs::is_directory(path) && fs::is_empty(path));
}

void write_model_folder(const Weights& weights, const Tokenizer& tokenizer, const Path& folder) {
  if (is_taken(folder)) reject("{} exists already; choose another name", folder.string());
  Path whole = fs::weakly_canonical(fs::absolute(folder));
  if (!whole.has_filename()) whole = whole.parent_path();
  const Path partial = fmt::format("{}.{}.partial", whole.string(), getpid());
  try {
    const bool in_vocab = tokenizer.end_of_text() < weights.config.vocab;
    write_hf_model(weights, in_vocab ? std::optional(tokenizer.end_of_text()) : std::nullopt,
                   partial);
    tokenizer.save(partial);
    fs::rename(partial, whole);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
}

Path checkpoint_path(const Path& run, int64_t steps) {
  return run / fmt::format("{}{:08}", kStepPrefix, steps);
}

std::optional<Path> latest_checkpoint(const Path& run) {
  std::string latest;
  for (const fs::directory_entry& entry : fs::directory_iterator(run)) {
    const std::string name = entry.path().filename().string();
    if (is_checkpoint_name(name) && is_hf_folder(entry.path()) &&
        std::pair(name.size(), name) > std::pair(latest.size(), latest)) {
      latest = name;
    }
  }
  return latest.empty() ? std::nullopt : std::optional(run / latest);
}

}  // namespace kiln
