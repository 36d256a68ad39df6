#include "ops/op.h"

#include <fmt/core.h>

#include <algorithm>

namespace kiln {
namespace {

/// The tensors and values in the order of their declaration, with structs taken apart.
std::vector<Field> leaves_of(Field root) {
  std::vector<Field> leaves;
  std::vector<Field> pending;
  pending.push_back(std::move(root));
  while (!pending.empty()) {
    Field field = std::move(pending.back());
    pending.pop_back();
    std::move(field.parts.rbegin(), field.parts.rend(), std::back_inserter(pending));
    if (!field.name.empty()) leaves.push_back(std::move(field));
  }
  return leaves;
}

}  // namespace

Operands Op::operands() {
  Operands operands;
  for (const Field& field : leaves_of(type_->fields(held_))) {
    if (field.tensor != nullptr && *field.tensor)
      operands.push_back({field.name, field.tensor, field.access});
  }
  return operands;
}

std::vector<std::string> Op::settings() const {
  std::any copy = held_;
  std::vector<std::string> settings;
  for (const Field& field : leaves_of(type_->fields(copy))) {
    const bool is_there = field.tensor != nullptr && *field.tensor;
    const bool is_missing = field.tensor != nullptr && !is_there && !field.is_optional;
    if (!field.is_set && !is_missing && !(is_there && field.is_optional)) continue;
    const std::string name = (is_missing ? "no " : "") + std::string(field.name);
    if (std::ranges::count(settings, name) == 0) settings.push_back(name);
  }
  return settings;
}

std::string describe(Op op) {
  std::string text(op.name());
  for (const Operand& operand : op.operands()) {
    text += fmt::format(" {}={}{}", operand.name, to_string(operand.tensor->dtype()),
                        to_string(operand.tensor->shape()));
  }
  return text;
}

}  // namespace kiln
