#pragma once

#include <atomic>
#include <thread>

#include "infer/batch_generator.h"

namespace kiln::serve {

/// Hands completions from the connections' threads to the one that runs the generator.
class Scheduler {
 public:
  /// It takes on no more than `capacity` completions, running or waiting.
  Scheduler(BatchGenerator& generator, int64_t capacity);

  /// A request's completions. They hold their places until this is destroyed, which cancels them.
  class Ticket {
   public:
    /// Throws an HttpError if there are not so many places now.
    Ticket(Scheduler& scheduler, int64_t places);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    /// Whether `run` has ended with an error, so that the completions will never end.
    [[nodiscard]] bool is_abandoned() const { return scheduler_.has_failed_; }

    std::vector<std::shared_ptr<Completion>> completions;

   private:
    Scheduler& scheduler_;
    int64_t places_;
  };

  /// Queues `count` requests, or rejects one that could never run. Each has a copy of its prompt,
  /// so `request_at` is called only once they have their places.
  [[nodiscard]] std::unique_ptr<Ticket> submit(
      const Tokenizer& tokenizer, int64_t count,
      const std::function<CompletionRequest(int64_t index)>& request_at);
  /// Throws the HttpError that a request for one answer would get now, if any.
  void check_room() const;

  /// Generates until `should_stop` says so, and then until the tickets that are out have come back.
  void run(const std::function<bool()>& should_stop);

  [[nodiscard]] bool is_stopping() const;
  /// The places of the tickets that are out.
  [[nodiscard]] int64_t load() const;

 private:
  using Completions = std::vector<std::shared_ptr<Completion>>;

  void check_room_while_locked(int64_t places) const;
  void wake_readers(const std::stop_token& stop);

  BatchGenerator& generator_;
  int64_t capacity_;
  mutable std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable_any stepped_;
  Completions inbox_, to_wake_;
  int64_t load_ = 0;
  bool is_stopping_ = false;
  std::atomic<bool> has_failed_ = false;
  /// Waking a reader takes a system call, during which the device would idle, so this thread does
  /// it. It starts before the connections do, which may leave no thread to be had.
  std::jthread waker_;
};

}  // namespace kiln::serve
