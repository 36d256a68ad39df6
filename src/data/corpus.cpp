#include "data/corpus.h"

#include <omp.h>

#include <future>

#include "system/json.h"
#include "system/log.h"
#include "system/status_line.h"

namespace kiln {
namespace {

struct Job {
  TextPiece piece;
  std::vector<int32_t> tokens{};
  std::exception_ptr error{};
};

/// The files' pieces, in batches.
class Batches {
 public:
  Batches(const std::vector<Path>& files, const TextOptions& options, bool only_at_spaces)
      : files_(files), options_(options), only_at_spaces_(only_at_spaces) {}

  /// Empty at the end. A fault in reading comes as a last job, after the faults that precede it.
  std::vector<Job> next(std::size_t bytes) {
    constexpr std::size_t kJobOverhead = 1024;
    std::vector<Job> jobs;
    try {
      for (std::size_t taken = 0; taken < bytes && (reader_ || opened_ < files_.size());) {
        if (!reader_)
          reader_ = std::make_unique<TextReader>(files_[opened_++], options_, only_at_spaces_);
        if (std::optional<TextPiece> piece = reader_->next()) {
          taken += piece->bytes.size() + kJobOverhead;
          jobs.push_back({std::move(*piece)});
        } else {
          closed_bytes_ += std::exchange(reader_, nullptr)->stored_bytes_read();
        }
      }
    } catch (...) {
      jobs.push_back({{}, {}, std::current_exception()});
    }
    return jobs;
  }

  [[nodiscard]] int64_t stored_bytes_read() const {
    return closed_bytes_ + (reader_ ? reader_->stored_bytes_read() : 0);
  }

 private:
  const std::vector<Path>& files_;
  const TextOptions& options_;
  bool only_at_spaces_;
  std::size_t opened_ = 0;
  std::unique_ptr<TextReader> reader_;
  int64_t closed_bytes_ = 0;
};

void encode_job(Job& job, BpeEncoder& encoder, int32_t end_of_text, const TextOptions& options) {
  TextPiece& piece = job.piece;
  if (piece.is_json || !options.raw) piece.clean();
  if (!piece.is_json) {
    if (piece.is_first) job.tokens.push_back(end_of_text);
    encoder.encode(piece.bytes, job.tokens);
    return;
  }
  piece.for_each_line([&](std::string_view line, const std::string& place) {
    const ParsedJson json = parse_json_object(line, place);
    const auto field = json.find(options.field);
    if (field == json.end() || !field->is_string()) {
      reject("{}: expected a string in \"{}\", which --text-field can change; found {}", place,
             options.field, excerpt(json));
    }
    const auto& text = field->get_ref<const std::string&>();
    if (!text.empty()) job.tokens.push_back(end_of_text);
    encoder.encode(text, job.tokens);
  });
}

/// Nothing if a pipe is among them.
std::optional<int64_t> total_size(const std::vector<Path>& files) {
  int64_t total = 0;
  for (const Path& path : files) {
    std::error_code error;
    const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
    if (error) return std::nullopt;
    total += size;
  }
  return total;
}

}  // namespace

void encode_files(const std::vector<Path>& files, const Tokenizer& tokenizer,
                  const TextOptions& options, const TokenSink& sink) {
  if (files.empty()) return;
  constexpr std::size_t kBytesPerThread = 2 << 20;
  std::vector<BpeEncoder> encoders(omp_get_max_threads(),
                                   tokenizer.encoder(options.special_tokens, input_name(files[0])));
  const std::size_t batch_bytes = encoders.size() * kBytesPerThread;
  const std::optional<int64_t> total = total_size(files);
  Batches batches(files, options, encoders[0].matches_added_tokens());
  StatusLine status;
  int64_t tokens = 0;
  for (std::vector<Job> jobs = batches.next(batch_bytes); !jobs.empty();) {
    const int64_t read = batches.stored_bytes_read();
    auto reading = std::async(jobs.back().error ? std::launch::deferred : std::launch::async,
                              [&] { return batches.next(batch_bytes); });
#pragma omp parallel for schedule(dynamic)
    for (Job& job : jobs) {
      try {
        if (!job.error)
          encode_job(job, encoders[omp_get_thread_num()], tokenizer.end_of_text(), options);
      } catch (...) {
        job.error = std::current_exception();
      }
    }
    for (const Job& job : jobs) {
      if (job.error) std::rethrow_exception(job.error);
      if (!job.tokens.empty()) sink(job.tokens, job.piece.source);
      tokens += std::ssize(job.tokens);
    }
    status.update(fmt::format("tokenizing: {}{} read, {} tokens", format_bytes(read),
                              total ? " of " + format_bytes(*total) : "", tokens));
    jobs = reading.get();
  }
}

}  // namespace kiln
