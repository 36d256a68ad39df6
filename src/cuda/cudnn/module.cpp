// The only file that sees cuDNN, and cudnn-frontend, which is slow to compile.

#include "cuda/runtime/cudnn.h"
#include "cuda/runtime/graph.h"

// The frontend calls these directly, which would tie kiln to a driver at start-up.
// NOLINTBEGIN(readability-identifier-naming)
#define cuGraphCreate kiln::cuda::driver().create_graph
#define cuGraphGetNodes kiln::cuda::driver().graph_nodes
#define cuGetErrorString kiln::cuda::driver().error_string
// NOLINTEND(readability-identifier-naming)
#include <cudnn_frontend.h>

#include <cmath>
#include <map>

#include "core/check.h"

namespace kiln::cuda {
namespace {

namespace fe = cudnn_frontend;
using Attributes = fe::graph::Tensor_attributes;
using Node = std::shared_ptr<Attributes>;

void check_cudnn(cudnnStatus_t status, std::string_view doing) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN, {}: {}", doing, cudnnGetErrorString(status));
}

class GraphBuilder {
 public:
  GraphBuilder(fe::graph::Graph& graph, const Cudnn::Key& key) : graph_(graph), key_(key) {}

  void build() {
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const Node q = input(Cudnn::kQ);
    const Node k = input(Cudnn::kK);
    const Node v = input(Cudnn::kV);
    if (key_.pass >= Cudnn::Pass::kBackward) {
      auto options = common<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(
          key_.pass == Cudnn::Pass::kBackward);
      const auto [dq, dk, dv] = graph_.sdpa_backward(q, k, v, input(Cudnn::kY), input(Cudnn::kDy),
                                                     input(Cudnn::kLse), options);
      describe(dq->set_output(true), Cudnn::kDq);
      describe(dk->set_output(true), Cudnn::kDk);
      describe(dv->set_output(true), Cudnn::kDv);
    } else {
      const bool training = key_.pass == Cudnn::Pass::kTraining;
      const auto [y, lse] =
          graph_.sdpa(q, k, v, common<fe::graph::SDPA_attributes>().set_generate_stats(training));
      describe(y->set_output(true), Cudnn::kY);
      if (training) describe(lse->set_output(true), Cudnn::kLse);
    }
  }

 private:
  template <class Options>
  Options common() {
    Options options;
    options.set_causal_mask(true).set_attn_scale(1 / std::sqrt(static_cast<float>(key_.head_size)));
    if (key_.window > 0) options.set_diagonal_band_left_bound(static_cast<int>(key_.window));
    if (key_.dropout > 0) {
      options.set_dropout(key_.dropout, input(Cudnn::kSeed), input(Cudnn::kOffset));
    }
    return options;
  }

  Node input(Cudnn::Uid uid) {
    Attributes tensor;
    describe(tensor, uid);
    return graph_.tensor(tensor);
  }

  /// cuDNN's axes are (B, heads, T, head size), and strides place them in our layouts.
  void describe(Attributes& tensor, Cudnn::Uid uid) const {
    const auto [batch, heads, seq, size] =
        std::tie(key_.batch, key_.heads, key_.seq, key_.head_size);
    tensor.set_uid(uid);
    if (uid == Cudnn::kSeed || uid == Cudnn::kOffset) {
      tensor.set_dim({1, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(fe::DataType_t::INT64);
    } else if (uid == Cudnn::kLse) {
      tensor.set_dim({batch, heads, seq, 1})
          .set_stride({heads * seq, seq, 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
    } else {
      const bool is_output = uid == Cudnn::kY || uid == Cudnn::kDy;
      const bool is_query = is_output || uid == Cudnn::kQ || uid == Cudnn::kDq;
      const int64_t row = (is_output ? heads : heads + 2 * key_.kv_heads) * size;
      tensor.set_dim({batch, is_query ? heads : key_.kv_heads, seq, size})
          .set_stride({seq * row, size, row, 1});
    }
  }

  fe::graph::Graph& graph_;
  Cudnn::Key key_;
};

bool builds_cuda_graphs(const fe::graph::Graph& graph) {
  std::vector<fe::BehaviorNote_t> notes;
  return graph.get_behavior_notes(notes).is_good() &&
         std::count(notes.begin(), notes.end(),
                    fe::BehaviorNote_t::SUPPORTS_CUDA_GRAPH_NATIVE_API) > 0;
}

struct Plan {
  fe::graph::Graph graph;
  Cudnn::Support support;
};

Cudnn::Support build(fe::graph::Graph& graph, const Cudnn::Key& key, cudnnHandle_t handle) {
  try {
    GraphBuilder(graph, key).build();
    auto status = graph.build(handle, {fe::HeurMode_t::A});
    int64_t bytes = 0;
    if (status.is_good()) status = graph.get_workspace_size(bytes);
    return {status.is_good() ? "" : "cuDNN has no plan: " + status.get_message(), bytes};
  } catch (const std::exception& error) {
    return {std::string("cuDNN has no plan: ") + error.what()};
  }
}

class FrontendCudnn final : public Cudnn {
 public:
  [[nodiscard]] Support prepare(const Key& key) override;
  void execute(const Key& key, Pointers& pointers, void* workspace, cudaStream_t stream) override;

 private:
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<Key, Plan> plans_;
};

Cudnn::Support FrontendCudnn::prepare(const Key& key) {
  if (const auto found = plans_.find(key); found != plans_.end()) {
    return found->second.support;
  }
  if (!handle_) {
    cudnnHandle_t handle = nullptr;
    check_cudnn(cudnnCreate(&handle), "starting");
    handle_.reset(handle);
  }
  Plan& plan = plans_[key];
  plan.support = build(plan.graph, key, handle_.get());
  return plan.support;
}

void FrontendCudnn::execute(const Key& key, Pointers& pointers, void* workspace,
                            cudaStream_t stream) {
  cudnnHandle_t handle = handle_.get();
  fe::graph::Graph& graph = plans_.at(key).graph;
  const auto expect = [](fe::error_t status) {
    if (status.is_bad()) fail("cuDNN, running attention: {}", status.get_message());
  };
  check_cudnn(cudnnSetStream(handle, stream), "choosing a stream");
  // Captured from a stream, cuDNN 9.14's deterministic backward pass leaves copies from a host
  // buffer that it then frees. The graph that it builds itself owns its data.
  if (key.pass >= Pass::kBackward && is_recording(stream) && builds_cuda_graphs(graph)) {
    record_child_graph(stream, [&](cudaGraph_t child) {
      expect(graph.populate_cuda_graph(handle, pointers, workspace, child));
    });
  } else {
    expect(graph.execute(handle, pointers, workspace));
  }
}

}  // namespace
}  // namespace kiln::cuda

kiln::cuda::Cudnn* kiln_cudnn_module() {
  // PyTorch for CUDA 12 and for CUDA 13 bring their cuDNN under the same name.
  if (cudnnGetCudartVersion() / 1000 != CUDART_VERSION / 1000) return nullptr;
  return new kiln::cuda::FrontendCudnn();
}
