#pragma once

#include <atomic>

#include "infer/batch_generator.h"

namespace kiln::serve {

/// Hands completions from the connections' threads to the one that runs the generator.
class Scheduler {
 public:
  /// It takes on no more than `capacity` completions, running or waiting.
  Scheduler(BatchGenerator& generator, int64_t capacity)
      : generator_(generator), capacity_(capacity) {}

  /// A request's completions. They hold their places until this is destroyed, which cancels them.
  class Ticket {
   public:
    Ticket(Scheduler& scheduler, std::vector<std::shared_ptr<Completion>> all)
        : completions(std::move(all)), scheduler_(scheduler) {}
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    /// Whether `run` has ended with an error, so that the completions will never end.
    [[nodiscard]] bool is_abandoned() const { return scheduler_.has_failed_; }

    std::vector<std::shared_ptr<Completion>> completions;

   private:
    Scheduler& scheduler_;
  };

  /// Rejects a request that could never run. Returns null if there is no room for it now.
  [[nodiscard]] std::shared_ptr<Ticket> submit(const Tokenizer& tokenizer,
                                               const std::vector<CompletionRequest>& requests);

  /// Generates until `should_stop` says so, and then until the tickets that are out have come back.
  void run(const std::function<bool()>& should_stop);

  [[nodiscard]] bool is_stopping() const;
  /// The completions of the tickets that are out.
  [[nodiscard]] int64_t load() const;

 private:
  BatchGenerator& generator_;
  int64_t capacity_;
  mutable std::mutex mutex_;
  std::condition_variable submitted_;
  std::vector<std::shared_ptr<Completion>> inbox_;
  int64_t load_ = 0;
  bool is_stopping_ = false;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace kiln::serve
