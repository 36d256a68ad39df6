#include "optim/late_update.h"

#include <algorithm>

namespace kiln {
namespace {

constexpr int64_t kSlots = WeightStore::kSlots;

}  // namespace

LateUpdate::LateUpdate(const Executor& executor, const Optimizer& optimizer, int64_t layers)
    : optimizer_(optimizer), layers_(layers), norm_(executor.allocate({1}, DType::kF32)) {
  int64_t largest = 0;
  for (int64_t layer = 0; layer < layers; ++layer)
    largest = std::max(largest, optimizer.slot_of(layer).count);
  const auto state = [&] { return executor.allocate({largest}, optimizer.state_dtype()); };
  for (Slot& slot : slots_)
    slot = {state(), state(), optimizer.has(Optimizer::Part::kRounded) ? state() : Tensor(),
            executor.backend().make_event()};
}

AdamW LateUpdate::on_host(int64_t layer) const {
  return optimizer_.block_update(layer, norm_, clock_);
}

AdamW LateUpdate::in_slot(int64_t layer) const {
  AdamW op = on_host(layer);
  const Slot& slot = slots_.at(layer % kSlots);
  const Span place = optimizer_.slot_of(layer);
  op.grad = part_of(optimizer_.grads(), place);
  op.m = slot.m.slice(0, place.count);
  op.v = slot.v.slice(0, place.count);
  op.master = part_of(slot.master, {0, place.count});
  (slot.master ? op.rounded : op.master) = part_of(optimizer_.weights().flat, place);
  return op;
}

void LateUpdate::owe(const StepClock& clock) {
  clock_ = clock;
  is_owed_ = true;
}

void LateUpdate::settle(Executor& executor) {
  if (!std::exchange(is_owed_, false)) return;
  for (int64_t layer = 0; layer < layers_; ++layer) executor.run(on_host(layer));
}

void LateUpdate::fetch(const Executor& executor, int64_t layer) const {
  if (!is_in_pass_) return;
  if (layer >= kSlots) slots_.at(layer % kSlots).sent->wait_event(Stream::kExchange);
  const AdamW from = on_host(layer);
  const AdamW to = in_slot(layer);
  for (const auto part : {&AdamW::grad, &AdamW::m, &AdamW::v})
    executor.backend().copy_on(Stream::kExchange, from.*part, to.*part);
  if (to.rounded) executor.backend().copy_on(Stream::kExchange, from.master, to.master);
}

void LateUpdate::apply(Executor& executor, int64_t layer) const {
  if (!is_in_pass_) return;
  const AdamW from = in_slot(layer);
  const AdamW to = on_host(layer);
  executor.run(from);
  // The link carries both ways at once, and a forward pass leaves the side stream free.
  executor.wait_event(Stream::kSide);
  for (const auto part : {&AdamW::master, &AdamW::rounded, &AdamW::m, &AdamW::v}) {
    if (from.*part) executor.backend().copy_on(Stream::kSide, from.*part, to.*part);
  }
  slots_.at(layer % kSlots).sent->record(Stream::kSide);
}

void LateUpdate::end_pass() {
  if (std::exchange(is_in_pass_, false))
    slots_.at((layers_ - 1) % kSlots).sent->wait_event(Stream::kMain);
}

}  // namespace kiln
