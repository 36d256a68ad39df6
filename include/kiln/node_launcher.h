#pragma once

// A kernel that is recorded in a CUDA graph keeps the arguments that it was recorded with, so a
// random kernel would repeat its numbers. One launched through `launch_node` gets new arguments
// before each replay.

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

// The types behind CUfunction and cudaStream_t, so that this header needs none of CUDA's.
struct CUfunc_st;
struct CUstream_st;

namespace kiln {

struct NodeConfig {
  /// From cudaGetFuncBySymbol, called in the library that holds the kernel.
  CUfunc_st* function = nullptr;
  CUstream_st* stream = nullptr;
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned shared_bytes = 0;
};

namespace detail {
/// `arguments` point into storage that `refresh` owns and changes. They leave out the id.
void launch_node(const NodeConfig& config, const std::vector<void*>& arguments,
                 const std::function<void()>& refresh);
}  // namespace detail

/// Launches `kernel(id, arguments...)`, where `id` is unique to this launch and can be ignored.
///
/// `refresh(arguments&...)` may change the arguments. It is called once before each execution, in
/// launch order: at once for a plain launch, and before each replay for a recorded one. So the same
/// callbacks give the same results either way. What it refers to must outlive the graph.
template <class... Arguments, class Refresh>
void launch_node([[maybe_unused]] void (*kernel)(unsigned, Arguments...), const NodeConfig& config,
                 Refresh refresh, std::type_identity_t<Arguments>... arguments) {
  auto values = std::make_shared<std::tuple<Arguments...>>(std::move(arguments)...);
  const std::vector<void*> pointers = std::apply(
      [](Arguments&... value) { return std::vector<void*>{static_cast<void*>(&value)...}; },
      *values);
  detail::launch_node(config, pointers, [values, callback = std::move(refresh)]() mutable {
    std::apply(callback, *values);
  });
}

}  // namespace kiln
