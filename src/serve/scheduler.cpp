#include "serve/scheduler.h"

#include "core/check.h"
#include "serve/http_error.h"

namespace kiln::serve {

Scheduler::Scheduler(BatchGenerator& generator, int64_t capacity)
    : generator_(generator),
      capacity_(capacity),
      waker_([this](const std::stop_token& stop) { wake_readers(stop); }) {}

Scheduler::Ticket::Ticket(Scheduler& scheduler, int64_t places)
    : scheduler_(scheduler), places_(places) {
  const std::scoped_lock lock(scheduler_.mutex_);
  scheduler_.check_room_while_locked(places_);
  scheduler_.load_ += places_;
}

Scheduler::Ticket::~Ticket() {
  for (const std::shared_ptr<Completion>& completion : completions)
    completion->end(Finish::kCancelled);
  const std::scoped_lock lock(scheduler_.mutex_);
  scheduler_.load_ -= places_;
}

void Scheduler::check_room_while_locked(int64_t places) const {
  if (is_stopping_) throw HttpError(Status::kUnavailable, "the server is stopping");
  if (load_ + places > capacity_)
    throw HttpError(Status::kUnavailable, "the server's queue is full");
}

void Scheduler::check_room() const {
  const std::scoped_lock lock(mutex_);
  check_room_while_locked(1);
}

std::unique_ptr<Scheduler::Ticket> Scheduler::submit(
    const Tokenizer& tokenizer, int64_t count,
    const std::function<CompletionRequest(int64_t)>& request_at) {
  if (count > capacity_)
    reject("the request asks for {} answers, and the server takes {}", count, capacity_);
  auto ticket = std::make_unique<Ticket>(*this, count);
  for (int64_t i = 0; i < count; ++i) {
    CompletionRequest request = request_at(i);
    generator_.check(request);
    ticket->completions.push_back(std::make_shared<Completion>(tokenizer, std::move(request)));
  }
  const std::scoped_lock lock(mutex_);
  inbox_.insert(inbox_.end(), ticket->completions.begin(), ticket->completions.end());
  submitted_.notify_one();
  return ticket;
}

void Scheduler::run(const std::function<bool()>& should_stop) try {
  constexpr std::chrono::milliseconds kCheckForStop(50);
  Completions unended;
  while (true) {
    std::unique_lock lock(mutex_);
    if (generator_.size() == 0)
      submitted_.wait_for(lock, kCheckForStop, [this] { return !inbox_.empty(); });
    is_stopping_ = is_stopping_ || should_stop();
    if (is_stopping_ && load_ == 0) return;
    for (std::shared_ptr<Completion>& completion : std::exchange(inbox_, {}))
      generator_.add(unended.emplace_back(std::move(completion)));
    lock.unlock();
    generator_.step();
    if (unended.empty()) continue;
    lock.lock();
    to_wake_.insert(to_wake_.end(), unended.begin(), unended.end());
    lock.unlock();
    stepped_.notify_one();
    std::erase_if(unended, [](const auto& completion) { return completion->has_ended(); });
  }
} catch (...) {
  has_failed_ = true;
  throw;
}

void Scheduler::wake_readers(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (!stepped_.wait(lock, stop, [this] { return !to_wake_.empty(); })) return;
    const Completions completions = std::exchange(to_wake_, {});
    lock.unlock();
    for (const std::shared_ptr<Completion>& completion : completions) completion->wake_reader();
  }
}

bool Scheduler::is_stopping() const {
  const std::scoped_lock lock(mutex_);
  return is_stopping_;
}

int64_t Scheduler::load() const {
  const std::scoped_lock lock(mutex_);
  return load_;
}

}  // namespace kiln::serve
