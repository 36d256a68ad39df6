#pragma once

#include <kiln/device.h>

#include <cstdint>
#include <functional>

/// y = x, with each element's sign flipped at random. `seed` is asked before each execution.
void flip_signs(kiln::Device& device, const kiln::Tensor& x, const kiln::Tensor& y,
                const std::function<std::uint64_t()>& seed);
