#pragma once

#include "tokenizer/jinja/value.h"

namespace kiln::jinja {

/// A statement or an expression. Each type's comment lists its children.
struct Node {  // NOLINT(misc-no-recursion): the parser limits the depth.
  enum class Type : uint8_t {
    kConstant,
    kName,
    kList,
    kTuple,
    kDict,         ///< Keys and values in turn.
    kAttribute,    ///< The object.
    kItem,         ///< The object and the key.
    kSlice,        ///< The object, start, stop and step.
    kCall,         ///< The function, and its arguments.
    kFilter,       ///< The value, and the arguments.
    kTest,         ///< The value, and the arguments.
    kKeyword,      ///< The value of a named argument, or a parameter's default.
    kKeywords,     ///< The dict after `**` in a call.
    kNot,          ///< The operand.
    kAnd,          ///< Left and right.
    kOr,           ///< Left and right.
    kOperator,     ///< Left and right.
    kConditional,  ///< The value, the condition, and the alternative.
    kBlock,        ///< Statements. As an expression, it is the text that they write.
    kIf,           ///< Conditions and their blocks in turn.
    kFor,          ///< The target, the list, the condition, the body, and the `else`.
    kSet,          ///< The target and the value.
    kMacro,        ///< The parameters, and then the body.
    kGeneration,   ///< The body.
    kBreak,
    kContinue,
  };

  Type type;
  int line;
  Value value{};  ///< The constant, or else the name or the operator.
  std::vector<Node> children{};
  int depth = 0;

  [[nodiscard]] const std::string& name() const { return value.bytes(); }
};

/// Returns a block. A fault is thrown as an InputError that starts with its line.
[[nodiscard]] Node parse(std::string_view source);

}  // namespace kiln::jinja
