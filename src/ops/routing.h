// A mixture of experts sends each of N tokens to k of E experts. These ops choose them, and measure
// how evenly they are used.
#pragma once

#include "ops/op.h"

namespace kiln {

/// A warp holds a token's logits in registers, and a pick in each lane.
inline constexpr int64_t kMostExperts = 512;
inline constexpr int64_t kMostPicks = 32;

/// With z = factor · (logits + bias), a token picks the experts with the k largest z, the largest
/// first and the earlier of two equal ones. A pick's gate is its expert's share of softmax(z), or
/// with `renormalise` of the softmax over the picks alone, times the expert's element of `scales`.
/// The bias is in the working precision, and `scales` in fp32.
struct RoutingRule {
  Tensor bias{}, scales{};
  float factor = 1;
  bool renormalise = false;

  auto fields() {
    return std::array{optional(in("router_bias", bias)), optional(in("scales", scales)),
                      setting("factor", factor != 1), setting("renormalise", renormalise)};
  }
};

/// A whole number above 0 that orders as z does. NaN gets a place too, so picks are always valid.
KILN_HOST_DEVICE inline uint32_t routing_key(float z) {
  constexpr uint32_t kSign = 1U << 31U;
  const auto bits = same_bits<uint32_t>(z);
  return bits < kSign ? bits + kSign : ~bits + 1;
}

/// From fp32 logits (N, E) to softmax(z) as `probabilities`, and to `picks` and fp32 `gates`, both
/// (N, k). `spread` (N, E), in the working precision, gets each gate in its expert's column.
struct Route {
  static constexpr std::string_view kName = "route";
  Tensor logits;
  RoutingRule rule;
  Tensor probabilities, picks, gates;
  Tensor spread{};

  auto fields() {
    return std::array{
        in("logits", logits), nested(rule),        out("probabilities", probabilities),
        out("picks", picks),  out("gates", gates), optional(out("spread", spread))};
  }
  static double flops() { return 0; }
};

/// The balancing loss, weight · E · Σ f · P. Over the `counted` tokens of all layers, f is an
/// expert's picks for each token and P its mean probability. `pooled` (E) has the picks.
struct Balance {
  Tensor pooled{}, counted{};
  float weight = 0;

  auto fields() {
    return std::array{optional(in("pooled", pooled)), optional(in("counted", counted)),
                      setting("weight", weight)};
  }
};

/// The slope of the balancing loss by a counted token's probability, for each of that expert's
/// picks. All experts together have `total` picks.
KILN_HOST_DEVICE inline float balance_slope(float weight, int experts, int picks, float total) {
  const float per_token = total > 0 ? static_cast<float>(picks) / total : 0;
  return weight * static_cast<float>(experts) * per_token * per_token;
}

/// dlogits, in the working precision, from the gradients of the gates and of `spread`, and from the
/// balancing loss. The column sums of `scale_shares` (N, E) are the gradient of the rule's scales.
struct RouteBackward {
  static constexpr std::string_view kName = "route_backward";
  Tensor probabilities, picks, dgates, dspread;
  RoutingRule rule;
  Balance balance;
  Tensor dlogits;
  Tensor scale_shares{};

  auto fields() {
    return std::array{in("probabilities", probabilities),
                      in("picks", picks),
                      in("dgates", dgates),
                      optional(in("dspread", dspread)),
                      nested(rule),
                      nested(balance),
                      out("dlogits", dlogits),
                      optional(out("scale_shares", scale_shares))};
  }
  static double flops() { return 0; }
};

/// `counted` (B, T), in fp32, is 0 for padding and otherwise 1. Padding is what no target depends
/// on: a token with no target at or after it in its sequence.
struct MarkCounted {
  static constexpr std::string_view kName = "mark_counted";
  Tensor targets, sequence_starts, counted;

  auto fields() {
    return std::array{in("targets", targets), optional(in("sequence_starts", sequence_starts)),
                      out("counted", counted)};
  }
  static double flops() { return 0; }
};

/// `load` (2, E) gets each expert's picks, and then the sum of its probabilities, with each token
/// as many times as it is `counted`. The picks are added to `pooled` too.
struct TallyRoutes {
  static constexpr std::string_view kName = "tally_routes";
  Tensor probabilities, picks, counted, load, pooled;

  auto fields() {
    return std::array{in("probabilities", probabilities), in("picks", picks),
                      in("counted", counted), out("load", load), out("pooled", pooled, true)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
