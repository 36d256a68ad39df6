#include "ops/swiglu.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// `width` is that of the result.
Vector swiglu(const Vector& x, int64_t width, bool is_gelu) {
  Vector y(x.size() / 2);
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    const int64_t gate = i + i / width * width;
    y[i] = (is_gelu ? gelu : silu)(x[gate]) * x[gate + width];
  }
  return y;
}

Vector swiglu_gradient(const Vector& dy, const Vector& x, int64_t width, bool is_gelu) {
  Vector dx(x.size());
  for (int64_t i = 0; i < std::ssize(dy); ++i) {
    const int64_t gate = i + i / width * width;
    dx[gate] = dy[i] * x[gate + width] * (is_gelu ? gelu_slope : silu_slope)(x[gate]);
    dx[gate + width] = dy[i] * (is_gelu ? gelu : silu)(x[gate]);
  }
  return dx;
}

void compute(const Swiglu& op, Values& v) { v["y"] = swiglu(v["x"], op.y.cols(), op.gelu); }

void compute(const SwigluBackward& op, Values& v) {
  v["dx"] = swiglu_gradient(v["dy"], v["x"], op.dy.cols(), op.gelu);
  v["y"] = swiglu(v["x"], op.dy.cols(), op.gelu);
}

double objective(const SwigluBackward& op, Values& v) {
  return dot(swiglu(v["x"], op.dy.cols(), op.gelu), v["dy"]);
}

/// From `pre` with the large product in it.
void finish_forward(const LowRankTerm& term, int64_t width, bool is_gelu, Values& v) {
  if (term) add_linear(v["pre"], v["left"], v["right"], {}, term.left.cols());
  v["y"] = swiglu(v["pre"], width, is_gelu);
}

void compute(const MatmulSwiglu& op, Values& v) {
  add_linear(v["pre"], v["x"], v["weight"], {}, op.x.cols());
  finish_forward(op.term, op.y.cols(), op.gelu, v);
}

void compute(const Fp8MatmulSwiglu& op, Values& v) {
  add_fp8_product(v["pre"], op.product, v);
  finish_forward(op.term, op.pre.cols() / 2, op.gelu, v);
  if (op.cast) fill_cast(op.cast, v["y"], op.pre.cols() / 2, v);
}

/// The gradient of SwiGLU's result.
template <class Backward>
Vector incoming_gradient(const Backward& op, Values& v) {
  Vector dy(op.pre.size() / 2);
  if constexpr (std::is_same_v<Backward, MatmulSwigluBackward>) {
    add_input_grad(dy, v["dy"], v["weight"], op.weight);
  } else {
    add_fp8_product(dy, op.product, v);
  }
  if (op.term) add_input_grad(dy, v["left"], v["right"], op.term.right);
  return dy;
}

template <class Backward>
void compute_backward(const Backward& op, Values& v) {
  v["dpre"] = swiglu_gradient(incoming_gradient(op, v), v["pre"], op.pre.cols() / 2, op.gelu);
  v["y"] = swiglu(v["pre"], op.pre.cols() / 2, op.gelu);
  if constexpr (std::is_same_v<Backward, Fp8MatmulSwigluBackward>) {
    if (op.cast) fill_cast(op.cast, v["dpre"], op.pre.cols(), v);
  }
}

template <class Backward>
double fused_objective(const Backward& op, Values& v) {
  return dot(swiglu(v["pre"], op.pre.cols() / 2, op.gelu), incoming_gradient(op, v));
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Swiglu>(compute),
                     reference<SwigluBackward>(compute, objective),
                     reference<MatmulSwiglu>(compute),
                     reference<Fp8MatmulSwiglu>(compute),
                     reference<MatmulSwigluBackward>(compute_backward, fused_objective),
                     reference<Fp8MatmulSwigluBackward>(compute_backward, fused_objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
