#include "cli/version.h"

#include <fmt/core.h>

#include "core/format_bytes.h"
#include "cuda/backend.h"
#include "kiln/error.h"

namespace kiln::cli {
namespace {

std::string describe_gpu() {
  try {
    const std::unique_ptr<Backend> gpu = cuda::make_backend();
    return fmt::format("GPU: {}, with {}", gpu->info().name, format_bytes(gpu->memory().total));
  } catch (const Error& error) {
    return fmt::format("GPU: none, since {}", cuda::why_unavailable().value_or(error.what()));
  }
}

}  // namespace

std::string version_text() {
  return fmt::format("kiln {}\nBuilt with: {}\n{}", KILN_VERSION, KILN_BUILT_WITH, describe_gpu());
}

}  // namespace kiln::cli
