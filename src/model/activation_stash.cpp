#include "model/activation_stash.h"

#include <utility>

namespace kiln {
namespace {

Tensor& input_of(SavedBlock& block) { return block.mixer_norms.before.x; }

}  // namespace

ActivationStash::ActivationStash(const Executor& executor, int64_t layers, int64_t elements,
                                 DType dtype)
    : places_(layers - 1), copied_(executor.backend().make_event()) {
  for (Tensor& place : places_) place = executor.allocate_on_host({elements}, dtype);
}

void ActivationStash::put(Executor& executor, std::span<SavedBlock> done) const {
  const int64_t layer = std::ssize(done) - 1;
  if (layer > 0) {
    await_copy(executor);
    Tensor& sent = input_of(done[layer - 1]);
    sent = place_of(layer - 1, sent);
  }
  const Tensor& input = input_of(done[layer]);
  // On a stream that a forward pass leaves free, so that weights can come the other way meanwhile.
  if (layer < std::ssize(places_))
    start_copy(executor, Stream::kSide, input, place_of(layer, input));
}

void ActivationStash::take(Executor& executor, std::span<SavedBlock> left) const {
  const int64_t layer = std::ssize(left) - 1;
  if (layer < std::ssize(places_)) await_copy(executor);
  if (layer == 0) return;
  Tensor& next = input_of(left[layer - 1]);
  const Tensor host = std::exchange(next, executor.allocate(next.shape(), next.dtype()));
  start_copy(executor, Stream::kExchange, host, next);
}

Tensor ActivationStash::place_of(int64_t layer, const Tensor& input) const {
  return places_[layer].view(0, input.shape(), input.dtype());
}

void ActivationStash::start_copy(Executor& executor, Stream stream, const Tensor& from,
                                 const Tensor& to) const {
  if (executor.dry()) return;
  executor.wait_event(stream);
  executor.backend().copy_on(stream, from, to);
  copied_->record(stream);
}

void ActivationStash::await_copy(const Executor& executor) const {
  if (!executor.dry()) copied_->wait_event(Stream::kMain);
}

}  // namespace kiln
