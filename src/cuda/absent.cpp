// Stands in for this folder in a build without CUDA.

#include "core/check.h"
#include "cuda/backend.h"
#include "kiln/node_launcher.h"

namespace kiln {
namespace {
constexpr std::string_view kReason = "this kiln was built without CUDA";
}

std::optional<std::string> cuda::why_unavailable() { return std::string(kReason); }

std::string cuda::describe_load() { return std::string(kReason); }

std::unique_ptr<Backend> cuda::make_backend(const Options& /*options*/) {
  reject("no usable GPU: {}", kReason);
}

void detail::launch_node(const NodeConfig& /*config*/, const std::vector<void*>& /*arguments*/,
                         const std::function<void()>& /*refresh*/) {
  reject("cannot launch a kernel: {}", kReason);
}

}  // namespace kiln
