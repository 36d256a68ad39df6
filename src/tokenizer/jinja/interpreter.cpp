#include "tokenizer/jinja/interpreter.h"

#include <algorithm>

#include "core/check.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/format.h"
#include "tokenizer/jinja/operators.h"

// NOLINTBEGIN(misc-no-recursion): `Step` limits the depth.
namespace kiln::jinja {
namespace {

/// The variables of the whole template, of one pass through a loop, or of one call.
struct Scope {
  const Scope* outer = nullptr;
  std::vector<std::pair<std::string_view, Value>> variables{};

  void set(std::string_view name, Value value) {
    for (auto& [known, old] : variables) {
      spend(1 + name.size() / 8);
      if (known != name) continue;
      old = std::move(value);
      return;
    }
    variables.emplace_back(name, std::move(value));
  }

  [[nodiscard]] Value get(const Value& name) const {
    const std::string_view wanted = name.bytes();
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer) {
      spend(scope->variables.size() * (1 + wanted.size() / 8));
      for (const auto& [known, value] : scope->variables) {
        if (known == wanted) return value;
      }
    }
    return is_function(wanted) ? Value::function(wanted) : name.as(Kind::kUndefined);
  }
};

class Interpreter {
 public:
  explicit Interpreter(const std::tm& now) : now_(now) {}

  [[nodiscard]] int line() const { return line_; }

  /// What a block writes, in a scope of its own.
  Text captured(const Node& block, const Scope& outer) {
    Scope scope{&outer};
    Text text;
    run(block, scope, text);
    return text;
  }

 private:
  using Type = Node::Type;
  enum class Flow : uint8_t { kNext, kBreak, kContinue };

  /// Pays for one node and counts its depth. After an exception, `line_` is still that node's.
  class Step {
   public:
    Step(Interpreter& owner, const Node& node) : owner_(owner), outer_line_(owner.line_) {
      constexpr int kDeepest = 400;
      owner.line_ = node.line;
      spend(kStepCost);
      if (++owner.depth_ > kDeepest) reject("its macros and blocks nest too deeply");
    }
    ~Step() {
      --owner_.depth_;
      if (std::uncaught_exceptions() == 0) owner_.line_ = outer_line_;
    }

   private:
    Interpreter& owner_;
    int outer_line_;
  };

  struct Macro {
    const Node* node;
    const Scope* scope;
  };

  Flow run(const Node& node, Scope& scope, Text& out) {
    const Step step(*this, node);
    const std::vector<Node>& parts = node.children;
    switch (node.type) {
      case Type::kBlock:
        for (const Node& part : parts) {
          if (const Flow flow = run(part, scope, out); flow != Flow::kNext) return flow;
        }
        break;
      case Type::kIf:
        for (std::size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i], scope).is_true()) return run(parts[i + 1], scope, out);
        }
        break;
      case Type::kFor:
        return run_loop(parts, scope, out);
      case Type::kSet:
        assign(parts[0], evaluate(parts[1], scope), scope);
        break;
      case Type::kMacro:
        scope.set(node.name(), node.value.as(Kind::kMacro, std::ssize(macros_)));
        macros_.push_back({&node, &scope});
        break;
      case Type::kGeneration: {
        Text text = captured(parts[0], scope);
        for (Origin& origin : text.origins) origin |= kGenerated;
        out.append(text);
        break;
      }
      case Type::kBreak:
        return Flow::kBreak;
      case Type::kContinue:
        return Flow::kContinue;
      default:
        print(evaluate(node, scope), out);
    }
    return Flow::kNext;
  }

  Flow run_loop(const std::vector<Node>& parts, const Scope& outer, Text& out) {
    std::vector<Value> items = evaluate(parts[1], outer).elements();
    Scope scope{&outer};
    std::erase_if(items, [&](const Value& item) {
      assign(parts[0], item, scope);
      return !evaluate(parts[2], scope).is_true();
    });
    const Value all = Value::list(std::move(items));
    // Jinja runs the `else` unless some pass has reached the end of the body.
    bool has_finished_a_pass = false;
    for (int64_t i = 0; i < std::ssize(all.items()); ++i) {
      scope.variables.clear();
      scope.set("loop", all.as(Kind::kLoop, i));
      assign(parts[0], all.items()[i], scope);
      const Flow flow = run(parts[3], scope, out);
      if (flow == Flow::kBreak) break;
      has_finished_a_pass = has_finished_a_pass || flow == Flow::kNext;
    }
    scope.variables.clear();
    return has_finished_a_pass ? Flow::kNext : run(parts[4], scope, out);
  }

  static void assign(const Node& target, const Value& value, Scope& scope) {
    if (target.type == Type::kName) {
      scope.set(target.name(), value);
    } else if (target.type == Type::kAttribute) {
      const Value object = scope.get(target.children[0].value);
      if (!object.is(Kind::kNamespace)) reject("cannot set an attribute of {}", object.described());
      object.assign(target.value, value);
    } else {
      const std::vector<Value> items = value.elements();
      if (items.size() != target.children.size())
        reject("cannot unpack {} values into {}", items.size(), target.children.size());
      for (std::size_t i = 0; i < items.size(); ++i) assign(target.children[i], items[i], scope);
    }
  }

  /// The values of every `stride`th child, from `first` on.
  std::vector<Value> values_of(const Node& node, const Scope& scope, std::size_t first = 0,
                               std::size_t stride = 1) {
    std::vector<Value> values;
    for (std::size_t i = first; i < node.children.size(); i += stride)
      values.push_back(evaluate(node.children[i], scope));
    return values;
  }

  Value evaluate(const Node& node, const Scope& scope) {
    const Step step(*this, node);
    switch (node.type) {
      case Type::kConstant:
        return node.value;
      case Type::kName:
        return scope.get(node.value);
      case Type::kList:
      case Type::kTuple:
        return Value::list(values_of(node, scope),
                           node.type == Type::kList ? Kind::kList : Kind::kTuple);
      case Type::kDict:
        return Value::dict(values_of(node, scope, 0, 2), values_of(node, scope, 1, 2));
      case Type::kBlock:
        return captured(node, scope);
      case Type::kConditional:
        return evaluate(node.children[evaluate(node.children[1], scope).is_true() ? 0 : 2], scope);
      default:
        return operate(node, evaluate(node.children[0], scope), scope);
    }
  }

  /// An expression whose first child has the value `first`.
  Value operate(const Node& node, const Value& first, const Scope& scope) {
    switch (node.type) {
      case Type::kAttribute:
        return attribute_of(first, node.value);
      case Type::kItem:
        return item_of(first, evaluate(node.children[1], scope));
      case Type::kSlice: {
        const std::vector<Value> bounds = values_of(node, scope, 1);
        return slice_of(first, bounds[0], bounds[1], bounds[2]);
      }
      case Type::kCall:
        return call(first, arguments_of(node, scope));
      case Type::kFilter:
        return apply_filter(node.name(), first, arguments_of(node, scope));
      case Type::kTest:
        return Value::boolean(apply_test(node.name(), first, arguments_of(node, scope)));
      case Type::kNot:
        return Value::boolean(!first.is_true());
      case Type::kAnd:
      case Type::kOr:
        if (first.is_true() == (node.type == Type::kOr)) return first;
        return evaluate(node.children[1], scope);
      case Type::kOperator:
        return apply_operator(node.name(), first, evaluate(node.children[1], scope));
      default:
        return first;
    }
  }

  static void add_keywords(const Value& dict, Arguments& args) {
    if (!dict.is(Kind::kDict)) reject("** needs a dict, and has {}", dict.described());
    for (const Value& key : dict.keys()) {
      if (!key.is(Kind::kString)) reject("** needs strings as keys, and has {}", key.described());
      args.keywords.push_back(key);
    }
    args.values.insert(args.values.end(), dict.items().begin(), dict.items().end());
  }

  Arguments arguments_of(const Node& node, const Scope& scope) {
    Arguments args;
    for (std::size_t i = 1; i < node.children.size(); ++i) {
      const Node& argument = node.children[i];
      if (argument.type == Type::kKeywords) {
        add_keywords(evaluate(argument.children[0], scope), args);
        continue;
      }
      const bool is_named = argument.type == Type::kKeyword;
      if (is_named) args.keywords.push_back(argument.value);
      (is_named ? args.values : args.positional).push_back(evaluate(argument, scope));
    }
    return args;
  }

  Value call(const Value& function, const Arguments& args) {
    if (function.is(Kind::kMacro)) return call_macro(macros_[function.number()], args);
    if (!function.is(Kind::kFunction)) reject("kiln cannot call {}", function.described());
    return function.items().empty() ? call_function(function.bytes(), args, now_)
                                    : call_method(function.bytes(), function.items()[0], args);
  }

  Value call_macro(Macro macro, const Arguments& args) {
    const std::vector<Node>& parts = macro.node->children;
    std::vector<std::string_view> names;
    for (std::size_t i = 0; i + 1 < parts.size(); ++i) names.emplace_back(parts[i].name());
    const std::vector<Value> given = args.bind(macro.node->name(), names);
    Scope scope{macro.scope};
    for (std::size_t i = 0; i < names.size(); ++i) {
      const bool is_given = i < args.positional.size() ||
                            std::find(args.keywords.begin(), args.keywords.end(), parts[i].value) !=
                                args.keywords.end();
      scope.set(names[i], is_given ? given[i] : evaluate(parts[i], scope));
    }
    return captured(parts.back(), scope);
  }

  const std::tm& now_;
  std::vector<Macro> macros_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace

Text render(const Node& root, const Value& variables, const std::tm& now) {
  // A million steps, and more for a longer chat, since some templates look through all of its
  // messages for each one.
  const Budget budget(
      std::min<std::size_t>((kStepCost << 20U) + 256 * variables.weight(), 1 << 30));
  Scope scope;
  for (std::size_t i = 0; i < variables.keys().size(); ++i)
    scope.variables.emplace_back(variables.keys()[i].bytes(), variables.items()[i]);
  Interpreter interpreter(now);
  try {
    return interpreter.captured(root, scope);
  } catch (const InputError& error) {
    reject("line {}: {}", interpreter.line(), error.what());
  }
}

}  // namespace kiln::jinja
// NOLINTEND(misc-no-recursion)
