#include "serve/scheduler.h"

#include <future>

#include "core/check.h"

namespace kiln::serve {

Scheduler::Ticket::~Ticket() {
  for (const std::shared_ptr<Completion>& completion : completions)
    completion->end(Finish::kCancelled);
  const std::scoped_lock lock(scheduler_.mutex_);
  scheduler_.load_ -= std::ssize(completions);
}

std::shared_ptr<Scheduler::Ticket> Scheduler::submit(
    const Tokenizer& tokenizer, const std::vector<CompletionRequest>& requests) {
  if (std::ssize(requests) > capacity_)
    reject("the request asks for {} answers, and the server takes {}", requests.size(), capacity_);
  std::vector<std::shared_ptr<Completion>> completions;
  for (const CompletionRequest& request : requests) {
    generator_.check(request);
    completions.push_back(std::make_shared<Completion>(tokenizer, request));
  }
  const std::scoped_lock lock(mutex_);
  if (is_stopping_ || load_ + std::ssize(completions) > capacity_) return nullptr;
  load_ += std::ssize(completions);
  inbox_.insert(inbox_.end(), completions.begin(), completions.end());
  submitted_.notify_one();
  return std::make_shared<Ticket>(*this, std::move(completions));
}

void Scheduler::run(const std::function<bool()>& should_stop) {
  constexpr std::chrono::milliseconds kCheckForStop(50);
  std::vector<std::shared_ptr<Completion>> unended;
  std::future<void> waking;
  while (true) {
    std::unique_lock lock(mutex_);
    if (generator_.size() == 0)
      submitted_.wait_for(lock, kCheckForStop, [this] { return !inbox_.empty(); });
    is_stopping_ = is_stopping_ || should_stop();
    if (is_stopping_ && load_ == 0) return;
    for (std::shared_ptr<Completion>& completion : std::exchange(inbox_, {}))
      generator_.add(unended.emplace_back(std::move(completion)));
    lock.unlock();
    try {
      generator_.step();
    } catch (...) {
      has_failed_ = true;
      throw;
    }
    if (unended.empty()) continue;
    // Each reader takes a system call to wake, and the device would idle meanwhile.
    waking = std::async(std::launch::async, [unended] {
      for (const std::shared_ptr<Completion>& completion : unended) completion->wake_reader();
    });
    std::erase_if(unended, [](const auto& completion) { return completion->has_ended(); });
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
