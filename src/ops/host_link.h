#pragma once

#include "ops/backend.h"
#include "ops/communicator.h"

namespace kiln {

/// The exchanges of a single rank whose own part is in host memory. Each is one copy.
class HostLink final : public Communicator {
 public:
  explicit HostLink(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int ranks() const override { return 1; }

  void reduce_scatter(const Tensor& whole, const Tensor& own, const Counts& /*counts*/,
                      Stream stream) override {
    backend_->copy_on(stream, whole, own);
  }
  void all_gather(const Tensor& own, const Tensor& whole, const Counts& /*counts*/,
                  Stream stream) override {
    backend_->copy_on(stream, own, whole);
  }

 private:
  std::shared_ptr<Backend> backend_;
};

}  // namespace kiln
