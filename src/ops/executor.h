#pragma once

#include <deque>

#include "ops/backend.h"

namespace kiln {

/// Sees every kernel that runs. An unfused op is seen as its parts.
class Observer {
 public:
  virtual ~Observer() = default;
  /// Must call `run`, which queues the op on the main stream.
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
  [[nodiscard]] bool dry() const { return options_.dry; }
  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) const {
    return memory_.allocate(shape, dtype);
  }
  /// Pinned host memory, which kernels can also read and write, at the speed of the link.
  [[nodiscard]] Tensor allocate_on_host(const Shape& shape, DType dtype) const;
  /// The sum of all such requests so far.
  [[nodiscard]] int64_t host_bytes() const { return host_bytes_; }

  // As the back end's, but they do nothing on a dry run or for an empty tensor.
  void upload(const Tensor& host, const Tensor& device) const;
  void copy(const Tensor& from, const Tensor& to) const;
  void fill_bytes(const Tensor& tensor, uint8_t value) const;

  void run(const Op& op);
  /// Runs the op beside the main stream. Its inputs must not change, nor its outputs be used, until
  /// `join`.
  void run_on_side_stream(const Op& op);
  void join();
  /// Work queued on `stream` from now on starts only after all ops so far, on either stream.
  void wait_event(Stream stream);

  void enter_layer(int64_t layer) const;

 private:
  /// An op on the side stream. Holding it keeps its memory from being reused.
  struct SideOp {
    Op op;
    std::vector<Tensor> scratch;
    Event* done;
  };

  /// Returns the scratch that the op took.
  std::vector<Tensor> dispatch(const Op& op, Stream stream);
  std::optional<std::vector<Tensor>> attempt(const Variant& variant, const Op& op, Stream stream,
                                             int block_size);
  Event* record_event(Stream stream);
  void join_oldest();

  Backend& backend_;
  Allocator& memory_;
  ExecutorOptions options_;
  std::deque<SideOp> side_ops_;
  std::vector<std::unique_ptr<Event>> events_;
  std::size_t events_recorded_ = 0;
  std::unique_ptr<Event> reached_;
  mutable int64_t host_bytes_ = 0;
};

}  // namespace kiln
