#include "serve/exchange.h"

namespace kiln::serve {

Exchange::Exchange(ApiRequest request, Scheduler& scheduler)
    : request_(std::move(request)),
      answer_(request_),
      ticket_(scheduler.submit(request_.model->tokenizer, request_.choices(),
                               [this](int64_t index) { return request_.choice(index); })) {}

std::string Exchange::next_bytes() {
  if (ticket_->is_abandoned()) fail("the model has failed, and the server stops");
  std::string bytes;
  std::chrono::milliseconds wait(50);
  for (std::size_t i = 0; i < ticket_->completions.size(); ++i) {
    Completion& completion = *ticket_->completions[i];
    bytes += answer_.add(i, completion.take(completion.has_ended() ? std::chrono::milliseconds()
                                                                   : std::exchange(wait, {})));
  }
  if (!first_token_time_ && usage().completion > 0) first_token_time_ = Clock::now();
  return is_complete() ? bytes + answer_.finish() : bytes;
}

}  // namespace kiln::serve
