#pragma once

// A user's library: built apart from kiln, with its own copy of the CUDA runtime.

#include <cstdint>

#include "kiln/device.h"

namespace foreign {

/// y += x · a random number for each element. If `draws` is given, each execution first takes its
/// seed from that counter and leaves it in `seed`.
void add_noise(kiln::Device& device, const kiln::Tensor& x, const kiln::Tensor& y,
               std::uint64_t& seed, std::uint64_t* draws);
/// y[0] = 10 · y[0] + *digit, through a functor that has padding bytes. All launches look alike.
void append_digit(kiln::Device& device, const kiln::Tensor& y, const int* digit);
/// Something that a graph cannot record, with its error ignored.
void wait_for_stream(kiln::Device& device);

}  // namespace foreign
