#include "ops/backend.h"

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {

void Backend::upload(const Tensor& host, const Tensor& device) {
  const Tensor converted = with_dtype(host, device.dtype());
  copy(converted, device);
  synchronize();
}

Tensor Backend::download(const Tensor& device) {
  const Tensor host = host_tensor(device.shape(), device.dtype());
  copy(device, host);
  synchronize();
  return is_real(device.dtype()) ? with_dtype(host, DType::kF32) : host;
}

void check_copy(const Tensor& from, const Tensor& to) {
  if (from.bytes() != to.bytes()) {
    reject("cannot copy {} {} to {} {}", to_string(from.dtype()), to_string(from.shape()),
           to_string(to.dtype()), to_string(to.shape()));
  }
}

}  // namespace kiln
