#include "ops/executor.h"

#include <fmt/format.h>

#include <utility>

#include "core/check.h"
#include "system/log.h"

namespace kiln {
namespace {

/// How many ops the side stream may lag behind: about one block's weight gradients.
constexpr std::size_t kMaxSideOps = 4;
/// A larger matmul fills the GPU for so long that running beside another only slows both.
constexpr double kMaxSideFlops = 4e11;
/// Each side op records two events, so a ring of this size never reuses one that is still awaited.
constexpr std::size_t kEventRing = 2 * (kMaxSideOps + 1);

class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, std::string_view name) : backend_(backend) {
    backend_.begin_range(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { backend_.end_range(); }

 private:
  Backend& backend_;
};

}  // namespace

Executor::Executor(Backend& backend, Allocator& memory, ExecutorOptions options)
    : backend_(backend), memory_(memory), options_(std::move(options)) {}

Tensor Executor::allocate_on_host(const Shape& shape, DType dtype) const {
  host_bytes_ += shape.size() * size_of(dtype);
  return dry() ? Arena().allocate(shape, dtype) : backend_.allocate_staging(shape, dtype);
}

void Executor::upload(const Tensor& host, const Tensor& device) const {
  if (device && !dry()) backend_.upload(host, device);
}

void Executor::copy(const Tensor& from, const Tensor& to) const {
  if (to && !dry()) backend_.copy(from, to);
}

void Executor::fill_bytes(const Tensor& tensor, uint8_t value) const {
  if (tensor && !dry()) backend_.fill_bytes(tensor, value);
}

void Executor::run(const Op& op) { dispatch(op, Stream::kMain); }

void Executor::run_on_side_stream(const Op& op) {
  if (!options_.side_stream || !backend_.info().is_gpu || op.flops() > kMaxSideFlops) {
    run(op);
    return;
  }
  if (side_ops_.size() == kMaxSideOps) join_oldest();
  // An observer sees all ops on the main stream. Memory is held all the same, as it was planned.
  if (options_.dry || options_.observer != nullptr) {
    side_ops_.push_back({op, dispatch(op, Stream::kMain), nullptr});
    return;
  }
  record_event(Stream::kMain)->wait_event(Stream::kSide);
  std::vector<Tensor> scratch = dispatch(op, Stream::kSide);
  side_ops_.push_back({op, std::move(scratch), record_event(Stream::kSide)});
}

void Executor::join() {
  while (!side_ops_.empty()) join_oldest();
}

void Executor::wait_event(Stream stream) {
  if (!reached_) reached_ = backend_.make_event();
  reached_->record(Stream::kMain);
  reached_->wait_event(stream);
  if (!side_ops_.empty() && side_ops_.back().done != nullptr)
    side_ops_.back().done->wait_event(stream);
}

void Executor::join_oldest() {
  if (Event* done = side_ops_.front().done) done->wait_event(Stream::kMain);
  side_ops_.pop_front();
}

Event* Executor::record_event(Stream stream) {
  if (events_.size() < kEventRing) events_.push_back(backend_.make_event());
  Event* event = events_[events_recorded_++ % kEventRing].get();
  event->record(stream);
  return event;
}

void Executor::enter_layer(int64_t layer) const {
  if (options_.observer != nullptr) options_.observer->enter_layer(layer);
}

std::vector<Tensor> Executor::dispatch(const Op& op, Stream stream) {
  const std::string_view name = op.name();
  const ProfilerRange range(backend_, name);
  if (const auto chosen = options_.kernels.find(name); chosen != options_.kernels.end()) {
    const KernelChoice& choice = chosen->second;
    const Variant& variant = find_variant(backend_.variants(), name, choice.variant);
    if (auto scratch = attempt(variant, op, stream, choice.block_size)) return *scratch;
    notice_once(
        fmt::format("variant {} cannot run {}; using the default", choice.variant, describe(op)));
  }
  for (const Variant& variant : backend_.variants()) {
    if (variant.op != name || variant.use == Use::kOnRequest) continue;
    const auto scratch = attempt(variant, op, stream, 0);
    if (!scratch) continue;
    if (variant.use == Use::kLastResort && !dry()) {
      notice_once(
          fmt::format("{} takes its slow variant '{}', since no faster one handles this "
                      "size or these settings",
                      name, variant.name));
    }
    return *scratch;
  }
  fail("{} has no kernel for {} with {}", backend_.info().name, describe(op),
       fmt::join(op.settings(), ", "));
}

std::optional<std::vector<Tensor>> Executor::attempt(const Variant& variant, const Op& op,
                                                     Stream stream, int block_size) {
  const auto invoke = [&](Executor& executor) -> std::optional<std::vector<Tensor>> {
    Call call(executor, stream, executor.dry(), block_size);
    if (!variant.run(call, op)) return std::nullopt;
    return call.held_scratch();
  };
  if (options_.observer == nullptr || variant.tier == Tier::kUnfused) return invoke(*this);
  // While a variant is only asked, the ops that it runs itself must neither run nor be seen.
  Executor asking(backend_, memory_, {.kernels = options_.kernels, .dry = true});
  if (!invoke(asking)) return std::nullopt;
  // The variant has taken the op, even if the observer runs something else in its place.
  std::optional<std::vector<Tensor>> scratch(std::in_place);
  options_.observer->observe(op, variant.name, [&] { scratch = invoke(*this); });
  return scratch;
}

}  // namespace kiln
