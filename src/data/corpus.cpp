#include "data/corpus.h"

#include <omp.h>

#include <future>

#include "data/documents.h"
#include "system/log.h"
#include "system/status_line.h"
#include "system/utf8.h"

namespace kiln {
namespace {

/// One thread's work on one chunk.
struct Job {
  Chunk chunk;
  std::vector<int32_t> tokens{};
  int64_t spelled_out = 0;  ///< How often the text has the name of the end-of-text token.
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

int64_t count_in(std::string_view text, std::string_view wanted) {
  int64_t count = 0;
  for (std::size_t at = text.find(wanted); at != std::string_view::npos;
       at = text.find(wanted, at + wanted.size()))
    ++count;
  return count;
}

/// Encodes jobs. Each thread has its own.
class JobEncoder {
 public:
  JobEncoder(const Tokenizer& tokenizer, const TextOptions& options, const std::string& source)
      : options_(&options),
        encoder_(tokenizer.encoder(options.special_tokens, source)),
        start_(options.has_old_rules() ? tokenizer.end_of_text() : tokenizer.document_start()),
        end_(options.has_old_rules() ? std::nullopt : tokenizer.document_end()),
        end_of_text_name_(tokenizer.decode(std::array{tokenizer.end_of_text()})),
        copies_bytes_(tokenizer.is_bytes() && !options.special_tokens) {}

  void encode(Job& job) {
    job.chunk.extract(*options_, [&](const Passage& passage) {
      const std::string_view text = passage.text;
      if (!copies_bytes_ && !options_->has_old_rules()) check_word_lengths(text, passage.place);
      if (!options_->special_tokens && end_of_text_name_.size() > 2)
        job.spelled_out += count_in(text, end_of_text_name_);
      if (passage.starts) job.tokens.push_back(start_);
      if (copies_bytes_) {
        const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
        job.tokens.insert(job.tokens.end(), bytes, bytes + text.size());
      } else {
        encoder_.encode(text, job.tokens, !passage.starts);
      }
      if (passage.ends && end_) job.tokens.push_back(*end_);
    });
  }

  [[nodiscard]] std::size_t last_cut(std::string_view text, std::size_t from) const {
    if (!copies_bytes_) return encoder_.last_cut(text, from);
    // Bytes have no words, so any place will do that splits neither a character nor a CRLF.
    constexpr std::size_t kLongestCharacter = 4;
    std::size_t cut = text.size() - 1;
    while (text.size() - cut < kLongestCharacter && is_continuation(text[cut])) --cut;
    return text[cut] == '\n' && text[cut - 1] == '\r' ? cut - 1 : cut;
  }

  [[nodiscard]] const std::string& end_of_text_name() const { return end_of_text_name_; }

 private:
  const TextOptions* options_;
  BpeEncoder encoder_;
  int32_t start_;
  std::optional<int32_t> end_;
  std::string end_of_text_name_;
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
  int64_t spelled_out = 0;
  for (std::vector<Job> jobs = read_jobs(reader, batch_bytes); !jobs.empty();) {
    const int64_t read = reader.stored_bytes_read();
    auto reading = std::async(jobs.back().error ? std::launch::deferred : std::launch::async,
                              [&] { return read_jobs(reader, batch_bytes); });
    encode_all(jobs, encoders);
    for (const Job& job : jobs) {
      if (job.error) std::rethrow_exception(job.error);
      reader.account_for(job.chunk);
      if (!job.tokens.empty() && !sink(job.tokens, job.chunk.file())) return {};
      tokens += std::ssize(job.tokens);
      spelled_out += job.spelled_out;
    }
    status.update(
        fmt::format("tokenizing: {}{} read, {} tokens", format_bytes(read), of_total, tokens));
    jobs = reading.get();
  }
  notices.print_totals();
  reader.finish();
  if (spelled_out > 0) {
    notices.print(
        fmt::format("the text has {} {} time(s), which is encoded as plain characters; if it "
                    "marks the end of a document, give --special-tokens",
                    model.end_of_text_name(), spelled_out));
  }
  return notices.printed();
}

}  // namespace kiln
