// Loads the CUDA module, or finds out what stands in its way.

#include "core/check.h"
#include "cuda/backend.h"
#include "cuda/driver_probe.h"
#include "cuda/module.h"
#include "system/module.h"
#include "system/pci.h"

namespace kiln::cuda {
namespace {

/// The CUDA that the module was built with, or 0 if it was not built.
constexpr int kCudaMajor = KILN_CUDA_MAJOR;

struct LoadResult {
  const ModuleFunctions* functions = nullptr;
  std::string reason{};  ///< Set if `functions` is null.
  std::string cure{};    ///< Set if a card that kiln supports may be standing idle.
};

bool user_hid_all_cards() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || *visible == '-');
}

LoadResult load() {
  if (user_hid_all_cards()) return {.reason = "CUDA_VISIBLE_DEVICES hides all cards"};
  const std::optional<DriverReport> driver = probe_driver();
  if (!driver) {
    return {.reason = "no NVIDIA driver is installed",
            .cure = has_nvidia_card() ? "install it, or start the container with --gpus all" : ""};
  }
  if (!driver->error.empty()) {
    return {.reason = "NVIDIA's driver says: " + driver->error,
            .cure = has_nvidia_card() ? "check nvidia-smi and CUDA_VISIBLE_DEVICES" : ""};
  }
  if (driver->capability < kLeastCapability) {
    return {.reason = fmt::format("{} has compute capability {}.{}, and kiln needs 8.0",
                                  driver->card, driver->capability / 10, driver->capability % 10)};
  }
  const Module module("cuda");
  if (!module.was_built()) {
    return {.reason = "this kiln was built without CUDA", .cure = std::string(kBuildHere)};
  }
  if (driver->cuda_major < kCudaMajor) {
    return {.reason = fmt::format("this kiln was built with CUDA {}, and the driver runs CUDA {}",
                                  kCudaMajor, driver->cuda_major),
            .cure = fmt::format("update the driver, or {}", kBuildHere)};
  }
  if (!module.error().empty()) {
    return {.reason = "the CUDA back end does not load: " + module.error(),
            .cure = fmt::format("for a kiln from pip, install its extra [cuda] or run pip install "
                                "'{}'; for any other, put CUDA {}'s libraries in LD_LIBRARY_PATH",
                                kCudaMajor == 12 ? "nvidia-cublas-cu12" : "nvidia-cublas==13.*",
                                kCudaMajor)};
  }
  return {module.entry_point<decltype(kiln_cuda_module)>()()};
}

const LoadResult& load_once() {
  static const LoadResult result = load();
  return result;
}

const ModuleFunctions& functions() {
  if (const auto reason = why_unavailable()) reject("no usable GPU: {}", *reason);
  return *load_once().functions;
}

}  // namespace

std::optional<std::string> why_unavailable() {
  const LoadResult& result = load_once();
  if (result.functions != nullptr) return std::nullopt;
  return result.cure.empty() ? result.reason : result.reason + "; " + result.cure;
}

bool has_idle_card() { return !load_once().cure.empty(); }

std::string describe_load() { return functions().describe_load(); }

std::unique_ptr<Backend> make_backend(const Options& options) {
  return functions().make_backend(options);
}

void choose_gpu(int local_rank) { functions().choose_gpu(local_rank); }

std::shared_ptr<Communicator> make_communicator(const std::shared_ptr<Backend>& backend,
                                                const distributed::ProcessGroup& group) {
  return functions().make_communicator(backend, group);
}

}  // namespace kiln::cuda

void kiln::detail::launch_node(const NodeConfig& config, const std::vector<void*>& arguments,
                               const std::function<void()>& refresh) {
  cuda::functions().launch_node(config, arguments, refresh);
}
