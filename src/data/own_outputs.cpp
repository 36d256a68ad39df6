#include "data/own_outputs.h"

#include <unistd.h>

#include <algorithm>

#include "data/shard.h"

namespace kiln {
namespace {

bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_regular(const Path& file) { return status_of(file).value_or(FileStatus()).is_regular; }

bool opening_has(const Path& file, std::string_view text) {
  return is_regular(file) &&
         MappedFile(file).text().substr(0, 200).find(text) != std::string_view::npos;
}

bool has_beside(const Path& file, std::initializer_list<const char*> names) {
  return std::any_of(names.begin(), names.end(),
                     [&](const char* name) { return is_regular(file.parent_path() / name); });
}

bool is_of_a_model(const Path& file) {
  return file.extension() == ".safetensors" || file.extension() == ".gguf" ||
         (is_among(file.filename(), {"config.json", "generation_config.json", "adapter_config.json",
                                     "adapter_base.json", "model.safetensors.index.json",
                                     "training_state.json", "checksums.txt", "tokenizer.json",
                                     "tokenizer_config.json", "special_tokens_map.json",
                                     "vocab.json", "merges.txt", "chat_template.jinja"}) &&
          has_beside(file, {"model.safetensors", "model.safetensors.index.json",
                            "adapter_model.safetensors", "tokenizer.json"}));
}

bool receives_our_output(const Path& file) {
  const std::optional<FileStatus> status = status_of(file);
  const auto is_it = [&](int descriptor) {
    return status_of(descriptor).value_or(FileStatus()).id == status->id;
  };
  return status && status->is_regular && (is_it(STDOUT_FILENO) || is_it(STDERR_FILENO));
}

}  // namespace

std::optional<Path> run_of(const Path& file) {
  Path run = file.parent_path();
  const std::string folder = run.filename();
  if (folder.starts_with("step_") || folder.starts_with("best_")) {
    run = run.parent_path();
  } else if (!file.filename().string().starts_with("events.out.tfevents.") &&
             !is_among(file.filename(), {"run.json", "config.toml", "metrics.jsonl",
                                         "samples.jsonl", "tuning.txt"})) {
    return std::nullopt;
  }
  return opening_has(run / "run.json", "\"kiln-run\"") ? std::optional(run / ".") : std::nullopt;
}

bool is_own_output(const Path& file) {
  if (is_partial_name(file) || is_partial_name(file.parent_path()) || run_of(file) ||
      is_of_a_model(file) || receives_our_output(file))
    return true;
  if (file.extension() == ".bin") return is_regular(file) && is_other_llmc_file(MappedFile(file));
  if (file.extension() == ".html") return opening_has(file, "content=\"kiln report\"");
  if (file.filename() == "README.md") return opening_has(file, R"(tags: ["kiln",)");
  // `kiln llmc` logs lines such as "s:1 trl:10.9".
  return file.filename() == "main.log" &&
         (opening_has(file, " trl:") || opening_has(file, " tel:"));
}

bool is_data_set_metadata(const Path& file) {
  return is_among(file.filename(),
                  {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}) ||
         (file.filename() == "state.json" && has_beside(file, {"dataset_info.json"}));
}

}  // namespace kiln
