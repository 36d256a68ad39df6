#pragma once

#include "cuda/backend.h"
#include "kiln/node_launcher.h"

namespace kiln::cuda {

/// Ampere's compute capability, as 10 · major + minor. Earlier cards have no bf16.
inline constexpr int kLeastCapability = 80;

/// The cure for a kiln that was built for another machine. A build fits the card that it finds.
inline constexpr std::string_view kBuildHere =
    "build kiln on this machine, with pip install '.[cuda]' or scripts/build in its source";

/// The module's side of the functions of the same names.
struct ModuleFunctions {
  decltype(&cuda::describe_load) describe_load;
  decltype(&cuda::make_backend) make_backend;
  decltype(&cuda::choose_gpu) choose_gpu;
  decltype(&cuda::make_communicator) make_communicator;
  decltype(&detail::launch_node) launch_node;
};

}  // namespace kiln::cuda

/// The entry point of libkiln_cuda.so.
extern "C" const kiln::cuda::ModuleFunctions* kiln_cuda_module();
