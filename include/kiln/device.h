#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "kiln/tensor.h"

struct CUstream_st;  // The type behind cudaStream_t.

namespace kiln {

class Backend;

/// Recorded work, with the memory that it allocated.
class Graph {
 public:
  /// Refreshes the arguments of kernels from `launch_node`, and queues the work again.
  void replay() const { replay_(); }

 private:
  friend class Device;
  explicit Graph(std::function<void()> replay) : replay_(std::move(replay)) {}

  std::function<void()> replay_;
};

/// The CPU, or a GPU with one stream. Copies refer to the same device. Use it from one thread at a
/// time.
class Device {
 public:
  [[nodiscard]] static Device cpu();
  /// The current CUDA device. Throws an InputError that says why if there is none.
  [[nodiscard]] static Device cuda();
  [[nodiscard]] static bool has_cuda();

  [[nodiscard]] bool is_gpu() const;
  [[nodiscard]] std::string name() const;
  /// Queue kernels here. Null on the CPU.
  [[nodiscard]] CUstream_st* stream() const;

  /// Uninitialised memory. Once dropped, it is reused by later work on the stream.
  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype);
  /// Queues a copy. Either tensor may view host memory.
  void copy(const Tensor& from, const Tensor& to);
  void zero(const Tensor& tensor);
  void synchronize();

  /// Records what `work` queues, without running it. If that cannot be recorded, it throws and the
  /// stream stays usable. On the CPU, each replay calls `work`.
  [[nodiscard]] Graph record(const std::function<void()>& work);
  [[nodiscard]] bool is_recording() const;

 private:
  friend struct DeviceAccess;
  struct State;
  explicit Device(std::shared_ptr<Backend> backend);

  std::shared_ptr<State> state_;
};

}  // namespace kiln
