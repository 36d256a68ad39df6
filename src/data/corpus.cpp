#include "data/corpus.h"

#include <omp.h>

#include <future>

#include "core/format_bytes.h"
#include "data/documents.h"
#include "system/status_line.h"
#include "system/utf8.h"
#include "tokenizer/special_tokens.h"

namespace kiln {
namespace {

/// One thread's work on one chunk.
struct Job {
  Chunk chunk;
  std::vector<int32_t> tokens{};
  bool opens_with_start = false;  ///< Its first token was put before a document, not read from it.
  std::exception_ptr error{};
};

/// Empty at the end. An error in reading becomes the last job, so that errors come in file order.
std::vector<Job> read_jobs(DocumentReader& reader, std::size_t bytes) {
  constexpr std::size_t kJobOverhead = 1024;
  std::vector<Job> jobs;
  try {
    for (std::size_t taken = 0; taken < bytes;) {
      std::optional<Chunk> chunk = reader.next();
      if (!chunk) break;
      taken += chunk->bytes() + kJobOverhead;
      jobs.push_back({std::move(*chunk)});
    }
  } catch (...) {
    jobs.emplace_back().error = std::current_exception();
  }
  return jobs;
}

/// Encodes jobs. Each thread has its own.
class JobEncoder {
 public:
  JobEncoder(const Tokenizer& tokenizer, const TextOptions& options, const std::string& source)
      : options_(&options),
        mode_(!options.rules.model_marks && !options.special_tokens
                  ? SpecialTokenMode::kText
                  : special_token_mode(options.special_tokens, options.no_special_tokens)),
        encoder_(tokenizer.encoder(mode_ != SpecialTokenMode::kText, source)),
        control_(tokenizer),
        start_(options.rules.model_marks ? tokenizer.document_start() : tokenizer.end_of_text()),
        end_(options.rules.model_marks ? tokenizer.document_end() : std::nullopt),
        start_name_(tokenizer.decode(std::array{start_})),
        copies_bytes_(tokenizer.is_bytes() && !start_name_.empty() &&
                      mode_ != SpecialTokenMode::kIds) {}

  void encode(Job& job) {
    job.chunk.extract(*options_, [&](const Passage& passage) { add(passage, job); });
  }

  /// Whether the document that comes after this token needs no start token of its own. One that
  /// ends with end-of-text has then written the mark between the two itself.
  [[nodiscard]] bool stands_for_start(int32_t token) const {
    return token == start_ && !end_ && options_->rules.model_marks;
  }

  [[nodiscard]] std::size_t last_cut(std::string_view text, std::size_t from) const {
    if (!copies_bytes_) return encoder_.last_cut(text, from);
    // Bytes have no words, so any place will do that splits no character, no CRLF, and not the name
    // of the one special token.
    constexpr std::size_t kLongestCharacter = 4;
    const std::size_t reach = start_name_.size();
    if (text.size() < 2 * reach + kLongestCharacter + 2) return 0;
    std::size_t cut = text.size() - reach - 1;
    for (std::size_t back = 1; back < kLongestCharacter && is_continuation(text[cut]); ++back)
      --cut;
    if (text[cut] == '\n' && text[cut - 1] == '\r') --cut;
    return std::min(cut, text.find(start_name_, cut - reach));
  }

 private:
  void add(const Passage& passage, Job& job) {
    std::vector<int32_t>& tokens = job.tokens;
    if (!copies_bytes_ && options_->rules.checks_content)
      check_word_lengths(passage.text, passage.place);
    if (mode_ == SpecialTokenMode::kAuto && options_->rules.refuses_ambiguity)
      control_.refuse_mere_mention(passage.text, passage.place);
    if (passage.starts && (tokens.empty() || !stands_for_start(tokens.back()))) {
      job.opens_with_start = job.opens_with_start || tokens.empty();
      tokens.push_back(start_);
    }
    const std::size_t first = tokens.size();
    if (copies_bytes_) {
      copy_bytes(passage.text, tokens);
    } else {
      encoder_.encode(passage.text, tokens, !passage.starts);
    }
    if (!end_) return;
    // Text that was rendered beforehand may have its start and its end already.
    if (passage.starts && tokens.size() > first && tokens[first] == start_)
      tokens.erase(tokens.begin() + static_cast<std::ptrdiff_t>(first));
    if (passage.ends && (tokens.empty() || tokens.back() != *end_)) tokens.push_back(*end_);
  }

  void copy_bytes(std::string_view text, std::vector<int32_t>& tokens) const {
    for (;;) {
      const std::size_t name =
          mode_ == SpecialTokenMode::kText ? std::string_view::npos : text.find(start_name_);
      const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
      tokens.insert(tokens.end(), bytes, bytes + std::min(name, text.size()));
      if (name == std::string_view::npos) return;
      tokens.push_back(start_);
      text.remove_prefix(name + start_name_.size());
    }
  }

  const TextOptions* options_;
  SpecialTokenMode mode_;
  BpeEncoder encoder_;
  ControlTokens control_;
  int32_t start_;
  std::optional<int32_t> end_;
  std::string start_name_;
  bool copies_bytes_;
};

/// " of 3.00 GiB", or nothing if a pipe is among the files.
std::string of_total_size(const std::vector<Path>& files) {
  int64_t total = 0;
  for (const Path& path : files) {
    const std::optional<FileStatus> status = path == kStdin ? std::nullopt : status_of(path);
    if (!status || !status->is_regular) return "";
    total += status->size;
  }
  return " of " + format_bytes(total);
}

void encode_all(std::vector<Job>& jobs, std::vector<JobEncoder>& encoders) {
#pragma omp parallel for schedule(dynamic)
  for (Job& job : jobs) {
    try {
      if (!job.error) encoders[omp_get_thread_num()].encode(job);
    } catch (...) {
      job.error = std::current_exception();
    }
  }
}

}  // namespace

std::vector<std::string> encode_files(const std::vector<Path>& files, const Tokenizer& tokenizer,
                                      const TextOptions& options, const TokenSink& sink) {
  if (files.empty()) return {};
  constexpr std::size_t kBytesPerThread = 2 << 20;
  const JobEncoder model(tokenizer, options, input_name(files[0]));
  std::vector<JobEncoder> encoders(omp_get_max_threads(), model);
  const std::size_t batch_bytes = encoders.size() * kBytesPerThread;
  const std::string of_total = of_total_size(files);
  Notices notices;
  DocumentReader reader(
      files, options,
      [&](std::string_view text, std::size_t from) { return model.last_cut(text, from); }, notices);
  StatusLine status;
  int64_t tokens = 0;
  constexpr std::size_t kNoFile = SIZE_MAX;
  std::size_t file_that_wrote_start = kNoFile;
  for (std::vector<Job> jobs = read_jobs(reader, batch_bytes); !jobs.empty();) {
    const int64_t read = reader.stored_bytes_read();
    auto reading = std::async(jobs.back().error ? std::launch::deferred : std::launch::async,
                              [&] { return read_jobs(reader, batch_bytes); });
    encode_all(jobs, encoders);
    for (const Job& job : jobs) {
      if (job.error) std::rethrow_exception(job.error);
      reader.account_for(job.chunk);
      const std::size_t file = job.chunk.file();
      const std::span<const int32_t> own =
          std::span(job.tokens)
              .subspan(job.opens_with_start && file_that_wrote_start == file ? 1 : 0);
      if (own.empty()) continue;
      if (!sink(own, file)) return {};
      tokens += std::ssize(own);
      file_that_wrote_start = model.stands_for_start(own.back()) ? file : kNoFile;
    }
    status.update(
        fmt::format("tokenizing: {}{} read, {} tokens", format_bytes(read), of_total, tokens));
    jobs = reading.get();
  }
  notices.print_totals();
  reader.finish();
  return notices.printed();
}

}  // namespace kiln
