#include <omp.h>

#include "cli/flags.h"
#include "data/corpus.h"
#include "data/paths.h"
#include "data/text.h"
#include "system/json.h"
#include "system/log.h"
#include "tokenizer/bpe_trainer.h"

namespace kiln::cli {
namespace {

struct TrainTokenizerFlags {
  std::vector<std::string> paths;
  std::string out;
  TextSettings text;
  std::optional<int64_t> vocab;
  bool json = false;
};

/// Gathers documents that arrive as byte tokens, and counts their words on all threads.
class WordCounter {
 public:
  void add(std::span<const int32_t> tokens) {
    for (const int32_t token : tokens) {
      if (token > UINT8_MAX) {
        texts_.emplace_back();
        continue;
      }
      texts_.back() += static_cast<char>(token);
      ++bytes_;
    }
    // The last document may go on, so its last word waits.
    std::string& last = texts_.back();
    const std::size_t from = last.size() - std::min(last.size(), tokens.size());
    if (const std::size_t cut = last_word_boundary(last, from, false); cut > 0) {
      std::string rest = last.substr(cut);
      last.resize(cut);
      texts_.push_back(std::move(rest));
    }
    check_word_lengths(texts_.back(), "the text");
    waiting_ += tokens.size();
    if (waiting_ >= trainers_.size() * kBytesPerThread) count_all_but_last();
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

  BpeTrainer finish() {
    texts_.emplace_back();
    count_all_but_last();
    for (; trainers_.size() > 1; trainers_.pop_back())
      trainers_[0].absorb(std::move(trainers_.back()));
    return std::move(trainers_[0]);
  }

 private:
  static constexpr std::size_t kBytesPerThread = 2 << 20;

  void count_all_but_last() {
    std::exception_ptr error;
#pragma omp parallel for schedule(dynamic)
    for (std::size_t i = 0; i < texts_.size() - 1; ++i) {
      try {
        trainers_[omp_get_thread_num()].count(texts_[i]);
      } catch (...) {
#pragma omp critical
        error = std::current_exception();
      }
    }
    if (error) std::rethrow_exception(error);
    texts_.erase(texts_.begin(), texts_.end() - 1);
    waiting_ = 0;
  }

  std::vector<BpeTrainer> trainers_ = std::vector<BpeTrainer>(omp_get_max_threads());
  std::vector<std::string> texts_{""};
  std::size_t waiting_ = 0;
  int64_t bytes_ = 0;
};

int run_train_tokenizer(const TrainTokenizerFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.paths, "train-tokenizer");
  for (const Path& path : files) {
    if (is_shard(path)) reject("{} holds tokens, and a tokenizer learns from text", path.string());
  }
  reject_if_taken(flags.out);
  // A special token's name only adds a few words to count, so it needs no decision here.
  TextOptions reading = flags.text.reading;
  reading.no_special_tokens = reading.no_special_tokens || !reading.special_tokens;
  WordCounter counter;
  encode_files(files, Tokenizer::bytes(), reading,
               [&](std::span<const int32_t> tokens, const auto& /*file*/) {
                 counter.add(tokens);
                 return true;
               });
  if (counter.bytes() == 0) reject("{} has no text", input_name(flags.paths[0]));
  const int64_t wanted = flags.vocab.value_or(0);
  const Tokenizer tokenizer = counter.finish().train(wanted);
  if (tokenizer.vocab() < wanted) {
    notice_once(fmt::format("the text has only enough words for {} of the {} tokens",
                            tokenizer.vocab(), wanted));
  }
  write_folder(flags.out, [&](const Path& partial) { tokenizer.save(partial); });
  if (flags.json) {
    fmt::print("{}\n", to_line({{"tokenizer", flags.out},
                                {"vocab", tokenizer.vocab()},
                                {"bytes", counter.bytes()}}));
  } else {
    fmt::print("{} tokens, learned from {} bytes, in {}\n", tokenizer.vocab(), counter.bytes(),
               flags.out);
  }
  return 0;
}

}  // namespace

void add_train_tokenizer(Command& program) {
  const auto flags = std::make_shared<TrainTokenizerFlags>();
  Command command = program.add({"train-tokenizer", "Learn a byte-level BPE tokenizer from text",
                                 "notes/ --vocab 4096 --out my-tokenizer"},
                                [flags] { return run_train_tokenizer(*flags); });
  command.section("The text and the tokenizer");
  command.texts("PATH", flags->paths, "The text, as files, folders or globs; - is standard input");
  command.number("--vocab", flags->vocab, {BpeTrainer::kSmallestVocab, 1 << 20},
                 "How many tokens, counting the 256 bytes and end-of-text");
  command.text("--out", flags->out, "A new folder, to give as --tokenizer");
  for (const char* name : {"PATH", "--vocab", "--out"}) command.require(name);
  declare_text_files(command, flags->text);
  declare_json(command, flags->json);
}

}  // namespace kiln::cli
