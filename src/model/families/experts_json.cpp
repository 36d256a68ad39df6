#include "model/families/experts_json.h"

namespace kiln {
namespace {

constexpr double kUsualBalanceWeight = 0.001;
constexpr const char* kPicks = "num_experts_per_tok";
constexpr const char* kBalances = "output_router_logits";
constexpr const char* kBalanceWeight = "router_aux_loss_coef";

}  // namespace

void read_experts(const ConfigFields& f, const char* count_field, int64_t usual_count,
                  int64_t usual_picks, Config& c) {
  c.experts =
      f.whole(count_field, f.whole(kExpertsField, f.whole(kLocalExpertsField, usual_count)));
  for (const char* spelling : {kExpertsField, kLocalExpertsField}) f.require(spelling, {c.experts});
  c.active_experts = f.whole(kPicks, usual_picks);
  c.balance_weight = f.flag(kBalances, false) ? f.real(kBalanceWeight, kUsualBalanceWeight) : 0;
}

void write_experts(const Config& c, const char* count_field, Json& json) {
  for (const char* spelling : {kExpertsField, kLocalExpertsField}) json.erase(spelling);
  json.update(Json{
      {count_field, c.experts}, {kPicks, c.active_experts}, {kBalances, c.balance_weight > 0}});
  if (c.balance_weight > 0) json[kBalanceWeight] = c.balance_weight;
}

void set_usual_experts(Config& c) {
  c.experts = 8;
  c.active_experts = 2;
  c.balance_weight = kUsualBalanceWeight;
}

}  // namespace kiln
