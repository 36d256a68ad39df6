#pragma once

#include "distributed/handshake.h"

namespace kiln::distributed {

/// Runs rank 0's side of the rendezvous, and returns connections to ranks 1, 2 and so on. A client
/// that is not a rank with this key and the job's secret is dropped. Before it throws, it sends the
/// error to the ranks that have joined.
[[nodiscard]] std::vector<Connection> receive_ranks(const Launch& launch,
                                                    const Descriptor& listener, uint64_t key,
                                                    const JobSecret& secret);

}  // namespace kiln::distributed
