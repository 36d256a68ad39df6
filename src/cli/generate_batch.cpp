// `kiln generate --prompts`.

#include "cli/prompt_file.h"
#include "data/records.h"

namespace kiln::cli {
namespace {

/// The answer with its record's fields, which is an example that `kiln train` reads.
std::string line_for(Json answer, const PromptRecord& record) {
  answer["completion"] = answer["text"];
  std::string line = to_line(answer);
  line.pop_back();
  for (const auto& [name, value] : record.fields) {
    std::string key = name;
    const auto is_taken = [&] {
      return answer.contains(normal_name(key)) ||
             (key != name && std::ranges::count(record.fields, key,
                                                [](const auto& field) { return field.first; }) > 0);
    };
    while (is_taken()) key.insert(0, "original_");
    line += fmt::format(",{}:{}", to_line(key), value);
  }
  return line + "}\n";
}

}  // namespace

void generate_for_file(const GenerateFlags& flags) {
  std::optional<FileWriter> out;
  if (!flags.out.empty()) out.emplace(flags.out);
  ModelSource model = flags.open();
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, TokenizerUse::kEncoding);
  const std::vector<PromptRecord> records = read_prompt_file(flags, tokenizer, model.config());
  std::vector<CompletionRequest> requests;
  for (const PromptRecord& record : records) add_samples(record.request, flags.samples, requests);
  BatchGenerator generator(flags.compute.open_for_generation(), model, tokenizer.vocab(),
                           limits_for(requests, flags.limits));
  for (const PromptRecord& record : records) {
    try {
      generator.check(record.request);
    } catch (const InputError& error) {
      reject("{}: {}", record.place, error.what());
    }
  }
  Json samples;
  complete_all(
      generator, tokenizer, requests, [&](std::size_t index, const CompletionPart& answer) {
        samples.push_back(answer_json(answer, requests[index].logprobs.has_value()));
        if (std::ssize(samples) < flags.samples) return;
        const std::string line = line_for(flags.samples > 1 ? with_samples(samples) : samples[0],
                                          records[index / flags.samples]);
        out ? out->write(line) : print_now(line);
        samples.clear();
      });
  if (out) out->commit();
}

}  // namespace kiln::cli
