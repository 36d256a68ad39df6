#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/memory.h"
#include "ops/variant.h"

namespace kiln {

/// A point in a stream's queue, as a CUDA event is.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  /// Work queued on `stream` from now on starts only after the event is reached.
  virtual void wait_event(Stream stream) = 0;
  /// Blocks the host until the event is reached.
  virtual void wait() = 0;
  /// Both events must have been reached.
  [[nodiscard]] virtual double milliseconds_since(const Event& earlier) const = 0;
};

/// Queues recorded work again.
using Replay = std::function<void()>;

struct DeviceInfo {
  std::string name;
  bool is_gpu = false;
  std::optional<double> peak_bf16_flops;  ///< Dense, by the data sheet; unknown for most devices.
  std::optional<double> peak_fp32_flops;
  int64_t cache_bytes = 0;    ///< The last level.
  bool has_fp8 = false;       ///< In its matmul units.
  bool has_fp8_head = false;  ///< Whether a kernel takes FP8 for the head's backward matmuls.
  bool has_fp8_experts =
      false;  ///< Whether one takes it for the experts' matmuls, on tensor cores.
};

struct MemoryInfo {
  int64_t free = 0;
  int64_t total = 0;
};

/// A device: its memory, its queues and the kernels that it has for each op. Calls queue work on
/// the main stream and may return before it is done. Each allocation is the device's own.
class Backend : public Allocator {
 public:
  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual MemoryInfo memory() const = 0;
  /// For each op, in order of preference.
  [[nodiscard]] virtual const std::vector<Variant>& variants() const = 0;

  /// Host memory that `copy` reads and writes without making the host wait.
  [[nodiscard]] virtual Tensor allocate_staging(const Shape& shape, DType dtype) = 0;
  /// Copies bytes. Either side may be on the host.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  /// The same on any stream.
  virtual void copy_on(Stream /*stream*/, const Tensor& from, const Tensor& to) { copy(from, to); }
  virtual void fill_bytes(const Tensor& tensor, uint8_t value) = 0;
  virtual void synchronize() = 0;
  [[nodiscard]] virtual std::unique_ptr<Event> make_event() = 0;

  /// Records what `work` queues, without running it. A device with no graphs returns `work`.
  [[nodiscard]] virtual Replay record(const std::function<void()>& work) { return work; }

  /// Runs `work`, and meanwhile picks the fastest algorithm for each shape in it, if there is a
  /// choice. Timing an op repeats it, so a sum that it accumulates into is left wrong.
  virtual void tune(const std::function<void()>& work) { work(); }
  /// Runs `work` without those picks. Work whose shapes are too many to tune then rounds the same,
  /// whether or not other work has had one of them.
  virtual void run_untuned(const std::function<void()>& work) { work(); }
  /// The picks that `tune` made, as the text of a tuning file; empty if it made none.
  [[nodiscard]] virtual std::string tuning() const { return {}; }

  /// The stream's CUDA stream, or null.
  [[nodiscard]] virtual void* native_stream(Stream /*stream*/) const { return nullptr; }
  /// Names the ops for a profiler.
  virtual void begin_range(std::string_view /*name*/) {}
  virtual void end_range() {}

  /// Copies a host tensor to the device, converting its dtype a piece at a time, and waits.
  void upload(const Tensor& host, const Tensor& device);
  /// A host copy of a device tensor, with narrower formats widened to fp32.
  [[nodiscard]] Tensor download(const Tensor& device);
};

/// Throws unless the two tensors have the same number of bytes.
void check_copy(const Tensor& from, const Tensor& to);

}  // namespace kiln
