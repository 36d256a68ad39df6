#pragma once

#include <deque>

#include "ops/backend.h"

namespace kiln {

/// Sees every kernel that runs. An unfused op is seen as its parts.
class Observer {
 public:
  virtual ~Observer() = default;
  /// Must call `run`, which queues the op on the main lane.
  virtual void observe(const Op& op, std::string_view variant,
                       const std::function<void()>& run) = 0;
  /// The ops that follow belong to this block, or to none if it is negative.
  virtual void enter_layer(int64_t /*layer*/) {}
};

struct ExecutorOptions {
  KernelChoices kernels{};
  bool side_stream = true;
  bool dry = false;  ///< Take memory and choose variants, but run nothing.
  Observer* observer = nullptr;
};

/// Picks a variant for each op and queues it.
class Executor {
 public:
  Executor(Backend& backend, Allocator& memory, ExecutorOptions options = {});

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] const ExecutorOptions& options() const { return options_; }
  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) const {
    return memory_.allocate(shape, dtype);
  }

  void run(const Op& op);
  /// Runs the op beside the main lane. Its inputs must not change, nor its outputs be used, until
  /// `join`.
  void run_on_side_stream(const Op& op);
  void join();
  /// Work queued on `lane` from now on starts only after all ops so far, those aside included.
  void wait_event(Stream stream);

  void enter_layer(int64_t layer) const;

 private:
  /// An op on the side lane, which keeps its memory from being reused.
  struct Aside {
    Op op;
    std::vector<Tensor> scratch;
    Event* done;
  };

  /// Returns the scratch that the op took.
  std::vector<Tensor> dispatch(const Op& op, Stream stream);
  std::optional<std::vector<Tensor>> attempt(const Variant& variant, const Op& op, Stream stream,
                                             int block_size);
  Event* mark(Stream stream);
  void join_oldest();

  Backend& backend_;
  Allocator& memory_;
  ExecutorOptions options_;
  std::deque<Aside> asides_;
  std::vector<std::unique_ptr<Event>> events_;
  std::size_t marks_ = 0;
  std::unique_ptr<Event> reached_;
};

}  // namespace kiln
