#include "formats/text_files.h"

#include "formats/checksums.h"
#include "system/json.h"
#include "tokenizer/hf_folder.h"

namespace kiln {
namespace {

Tokenizer with_generation_config(const Tokenizer& tokenizer, const ParsedJson& config) {
  if (config == generation_config_of(tokenizer)) return tokenizer;
  Vocabulary known = tokenizer.vocabulary();
  known.files[kGenerationConfigName] = config.dump(2) + "\n";
  return Tokenizer(std::move(known));
}

}  // namespace

TextFiles::TextFiles(Path folder) : folder_(std::move(folder)) {
  if (status_of(folder_ / kChecksumsName)) tokenizer_ = Tokenizer::saved_in(folder_);
  if (status_of(folder_ / kGenerationConfigName))
    generation_config_ = MappedFile(folder_ / kGenerationConfigName).text();
}

std::optional<Tokenizer> TextFiles::tokenizer() const {
  if (tokenizer_ || folder_.empty()) return tokenizer_;
  if (std::optional<Tokenizer> saved = Tokenizer::saved_in(folder_)) return saved;
  // To go on with bare ids, or with GPT-2's tokenizer, would lose the model's own.
  for (const char* name : {"tokenizer.model", "spiece.model", "tekken.json", "vocab.txt",
                           "qwen.tiktoken", "tiktoken.model"}) {
    if (!status_of(folder_ / name)) continue;
    reject(
        "kiln cannot read the tokenizer {}; save it as a tokenizer.json with Transformers, and "
        "put that beside it or give it as --tokenizer",
        (folder_ / name).string());
  }
  return std::nullopt;
}

ParsedJson generation_config_of(const Tokenizer& tokenizer) {
  const NamedTexts& files = tokenizer.vocabulary().files;
  const auto file = files.find(kGenerationConfigName);
  return file == files.end() ? ParsedJson::object()
                             : parse_json_object(file->second, kGenerationConfigName);
}

Tokenizer with_tuned_on_pairs(const Tokenizer& tokenizer, bool is_tuned) {
  ParsedJson config = generation_config_of(tokenizer);
  // An adapter's keys come on top of its base's, so false must be written out.
  if (is_tuned || config.contains(kTunedOnPairsKey)) config[kTunedOnPairsKey] = is_tuned;
  return with_generation_config(tokenizer, config);
}

Tokenizer with_sampling_of(const Tokenizer& tokenizer, const std::vector<TextFiles>& folders) {
  // The ids and the file's notes on itself belong to the tokenizer, unless that is only bare ids.
  const auto is_the_models = [&](const std::string& key) {
    return !tokenizer.has_token_bytes() ||
           (!key.ends_with("_token_id") && key != "_from_model_config" &&
            key != "transformers_version");
  };
  const ParsedJson before = generation_config_of(tokenizer);
  ParsedJson after = ParsedJson::object();
  for (const auto& item : before.items()) {
    if (!is_the_models(item.key())) after[item.key()] = item.value();
  }
  for (const TextFiles& folder : folders) {
    const ParsedJson config = parse_json_object(folder.generation_config().value_or("{}"),
                                                folder.folder() / kGenerationConfigName);
    for (const auto& item : config.items()) {
      if (is_the_models(item.key())) after[item.key()] = item.value();
    }
  }
  return with_generation_config(tokenizer, after);
}

}  // namespace kiln
