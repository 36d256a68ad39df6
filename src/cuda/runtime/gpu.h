#pragma once

#include <array>

#include "cuda/backend.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/cudnn.h"

namespace kiln::cuda {

/// The CUDA back end, as its kernels see it.
class Gpu final : public Backend {
 public:
  explicit Gpu(const Options& options);

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] MemoryInfo memory() const override;
  [[nodiscard]] const std::vector<Variant>& variants() const override;

  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) override;
  [[nodiscard]] Tensor allocate_staging(const Shape& shape, DType dtype) override;
  void copy(const Tensor& from, const Tensor& to) override { copy_on(Stream::kMain, from, to); }
  void copy_on(Stream which, const Tensor& from, const Tensor& to) override;
  void fill_bytes(const Tensor& tensor, uint8_t value) override;
  void synchronize() override;
  [[nodiscard]] std::unique_ptr<Event> make_event() override;

  [[nodiscard]] Replay record(const std::function<void()>& work) override;
  void tune(const std::function<void()>& work) override { blas_.tune(work); }
  void run_untuned(const std::function<void()>& work) override { blas_.run_untuned(work); }
  [[nodiscard]] std::string tuning() const override { return blas_.tuning().text(); }

  [[nodiscard]] void* native_stream(Stream which) const override { return stream(which); }
  void begin_range(std::string_view name) override;
  void end_range() override;

  [[nodiscard]] cudaStream_t stream(Stream which) const {
    return streams_.at(static_cast<std::size_t>(which)).get();
  }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const cudaDeviceProp& properties() const { return properties_; }
  [[nodiscard]] bool runs_hopper_kernels() const { return properties_.major == 9 && !portable_; }
  /// Whether a kernel may start before the one before it has ended.
  [[nodiscard]] bool starts_kernels_early() const { return !portable_; }
  /// The most shared memory for one block, static and dynamic together.
  [[nodiscard]] int64_t shared_bytes() const;
  [[nodiscard]] Blas& blas() { return blas_; }
  [[nodiscard]] Cudnn& cudnn();

  /// The memory of decode_adapter.cuh's Mailbox: a header and two boxes, in packs of 16 bytes.
  static constexpr int kMailboxHeaderPacks = 8;
  static constexpr int kMailboxPacks = 16 << 10;
  [[nodiscard]] const Tensor& mailbox() const { return mailbox_; }

 private:
  Options options_;
  bool portable_;  ///< KILN_NO_HOPPER is set, so the card does only what any other could.
  cudaDeviceProp properties_;
  DeviceInfo info_;
  std::array<Owned<cudaStream_t, cudaStreamDestroy>, 3> streams_;
  Blas blas_;
  Tensor mailbox_;
  std::unique_ptr<Cudnn> cudnn_;  ///< Loaded at first use, which most runs on Hopper never reach.
};

}  // namespace kiln::cuda
