#include "cli/flags.h"
#include "data/packing.h"
#include "data/paths.h"
#include "system/json.h"
#include "system/log.h"
#include "system/terminal.h"

namespace kiln::cli {
namespace {

struct InspectFlags {
  std::string model, base;
  std::vector<std::string> data;
  std::optional<int64_t> seq;
  int64_t limit = 3;
  TextSettings text;
  ExampleOptions examples;
  bool json = false;
};

/// Shows each character of an example, and keeps it apart from the marks around the scored text.
std::string spelled_out(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const Character c = first_character(text);
    if (c.code == '\n' || c.code == '\\') {
      shown += c.code == '\n' ? "\\n" : "\\\\";
    } else if (c.code == '\t' || c.code == U'⟦' || c.code == U'⟧') {
      shown += fmt::format("\\u{:04x}", static_cast<uint32_t>(c.code));
    } else {
      shown += text.substr(0, c.length);
    }
    text.remove_prefix(c.length);
  }
  return with_controls_escaped(shown);
}

std::string marked_text(const Examples& examples, int64_t example) {
  const std::span<const int32_t> ids = examples.ids_of(example);
  const std::span<const uint8_t> scored = examples.scored_of(example);
  TextDecoder decoder(examples.tokenizer);
  std::string text;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (scored[i] != 0 && scored[i - 1] == 0) text += "⟦";
    const bool is_last = i + 1 == ids.size();
    std::string piece = decoder.push(ids.subspan(i, 1));
    if (is_last) piece += decoder.finish();
    text += spelled_out(piece);
    if (scored[i] != 0 && (is_last || scored[i + 1] == 0)) text += "⟧";
    if (piece.ends_with('\n') && !is_last) text += '\n';
  }
  return text;
}

Json inspection_json(const Examples& examples, int64_t shown, const Packing& packing) {
  Json list = Json::array();
  for (int64_t i = 0; i < shown; ++i) {
    const std::span<const int32_t> ids = examples.ids_of(i);
    const std::span<const uint8_t> scored = examples.scored_of(i);
    list.push_back({{"ids", std::vector<int32_t>(ids.begin(), ids.end())},
                    {"scored", std::vector<int32_t>(scored.begin(), scored.end())},
                    {"cut", examples.is_cut[i] != 0}});
  }
  const ExampleCounts counts = examples.counts();
  return {{"examples", list},
          {"counts",
           {{"examples", counts.examples},
            {"tokens", counts.tokens},
            {"scored", counts.scored},
            {"with_stop", counts.with_stop},
            {"cut", counts.cut},
            {"dropped", counts.dropped},
            {"unanswered", counts.unanswered},
            {"skipped", counts.skipped}}},
          {"unused_fields", counts.fields.unused},
          {"rows", packing.rows()},
          {"fullness", packing.fullness()}};
}

int run_inspect(const InspectFlags& flags) {
  ModelSource model(flags.model, flags.base);
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  // It names a mixture. Text alone is refused by the reading, which can say what is missing.
  std::ignore = holds_examples(files, flags.text.reading, flags.examples);
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, TokenizerUse::kEncoding);
  const Examples examples = read_examples(files, tokenizer, flags.text.reading, flags.examples,
                                          flags.seq.value_or(INT64_MAX));
  const int64_t context = model.config().context;
  const int64_t seq = flags.seq.value_or(std::max(context, examples.counts().longest));
  // Such examples are the very ones that a user wants to look at, so they are shown whole.
  if (const auto fault = describe_too_long(examples, context, "--data"); fault && !flags.seq)
    notice_once(fmt::format("training will refuse this data: {}", *fault));
  if (examples.size() + examples.dropped + examples.unanswered + examples.skipped == 0)
    reject("--data {} has no records", flags.data.at(0));
  const Packing packing(examples, seq, 0, 0);
  const int64_t shown = std::min(flags.limit, examples.size());
  if (flags.json) {
    fmt::print("{}\n", to_line(inspection_json(examples, shown, packing)));
    return 0;
  }
  for (int64_t i = 0; i < shown; ++i) {
    fmt::print("--- example {}: {} tokens{}; ⟦this⟧ is scored\n{}\n\n", i + 1,
               examples.ids_of(i).size(), examples.is_cut[i] != 0 ? ", cut" : "",
               marked_text(examples, i));
  }
  fmt::print("{}\npacked rows: {}, {:.1f}% full\n", describe(examples.counts(), seq),
             packing.rows(), 100 * packing.fullness());
  return 0;
}

}  // namespace

void add_inspect(Command& program) {
  const auto flags = std::make_shared<InspectFlags>();
  Command command = program.add(
      {"inspect", "Show chats and pairs as training sees them, with the scored text marked",
       "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --limit 1"},
      [flags] { return run_inspect(*flags); });
  command.section(kDataHeading);
  command.text("--model", flags->model, kModelHelp);
  command.text("--base", flags->base, kBaseHelp);
  command.texts("--data", flags->data,
                "JSON, CSV, Parquet and Arrow, as files, folders or globs; - is standard input");
  command.require("--model");
  command.require("--data");
  command.number("--seq", flags->seq, kExtent, "Positions in a row. Default: the model's context");
  command.number("--limit", flags->limit, kCount,
                 "How many examples to show. The counts cover all");
  command.settings(table_of(flags->examples));
  declare_text_files(command, flags->text);
  declare_tokenizer(command, flags->text);
  declare_json(command, flags->json);
}

}  // namespace kiln::cli
