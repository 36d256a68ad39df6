#include <chrono>

#include "cli/flags.h"
#include "data/corpus.h"
#include "data/input.h"
#include "data/paths.h"
#include "data/shard_tokenizer.h"
#include "system/json.h"

namespace kiln::cli {
namespace {

struct TokenizeFlags {
  std::vector<std::string> paths;
  std::string out;
  TextSettings text{"gpt2"};
  int64_t shard_tokens = 100'000'000;
  bool json = false;
};

int run_tokenize(const TokenizeFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.paths, "tokenize");
  for (const Path& path : files) {
    if (is_shard(path))
      reject("{} is a token shard by its name or its header; expected text", path.string());
  }
  reject_if_taken(flags.out);
  const Tokenizer tokenizer = flags.text.named_tokenizer(TokenizerUse::kEncoding);
  const auto start = std::chrono::steady_clock::now();
  const TokenizerMark mark = mark_of(tokenizer, flags.text.tokenizer);
  check_copy_beside(flags.out, tokenizer, mark);
  ShardWriter writer(flags.out, mark, flags.shard_tokens);
  int64_t count = 0;
  encode_files(files, tokenizer, flags.text.reading,
               [&](std::span<const int32_t> tokens, std::size_t) {
                 writer.write(tokens);
                 count += std::ssize(tokens);
                 return true;
               });
  if (count == 0) reject("{} has no text", input_name(flags.paths[0]));
  save_beside(flags.out, tokenizer, mark);
  const std::vector<Path> shards = writer.commit();
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (flags.json) {
    fmt::print("{}\n", to_line({{"tokens", count},
                                {"files", shards},
                                {"tokens_per_s", static_cast<double>(count) / seconds}}));
  } else {
    fmt::print("{} tokens in {}{}\n", count, shards.front().string(),
               shards.size() > 1 ? " to " + shards.back().string() : "");
  }
  return 0;
}

}  // namespace

void add_tokenize(Command& program) {
  const auto flags = std::make_shared<TokenizeFlags>();
  Command command = program.add({"tokenize", "Turn text into llm.c's token shards",
                                 "notes/ --tokenizer gpt2 --out shards/notes.bin"},
                                [flags] { return run_tokenize(*flags); });
  command.section("The text and the shards");
  command.texts(
      "PATH", flags->paths,
      "Text, JSON, CSV, Parquet and Arrow, as files, folders or globs; - is standard input");
  command.text("--out", flags->out,
               "A new FILE.bin. Several shards become FILE_000000.bin and so on");
  command.require("PATH");
  command.require("--out");
  command.number("--shard-tokens", flags->shard_tokens, {1, INT32_MAX}, "The most in one shard");
  declare_text_files(command, flags->text);
  declare_tokenizer(command, flags->text);
  declare_json(command, flags->json);
}

}  // namespace kiln::cli
