#include "tokenizer/jinja/parser.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/check.h"
#include "core/parse.h"
#include "tokenizer/jinja/lexer.h"

// NOLINTBEGIN(misc-no-recursion): `Nesting` limits the depth.
namespace kiln::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  Node whole() { return block({}); }

 private:
  using Type = Node::Type;
  using Words = std::initializer_list<std::string_view>;
  static constexpr int kDeepestTree = 200;
  static constexpr int kDeepestNesting = 64;

  class Nesting {
   public:
    explicit Nesting(Parser& parser) : count_(parser.nesting_) {
      if (++count_ > kDeepestNesting) parser.refuse("it nests too deeply");
    }
    ~Nesting() { --count_; }

   private:
    int& count_;
  };

  [[nodiscard]] const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  const Token& next() { return tokens_[std::min(at_++, tokens_.size() - 1)]; }
  [[noreturn]] void refuse(std::string_view reason) const {
    reject("line {}: {}", peek().line, reason);
  }
  [[noreturn]] void refuse_token(std::string_view wanted) const {
    refuse(fmt::format("expected {}, found \"{:.40}\"", wanted, peek().text));
  }
  [[nodiscard]] bool sees(Words words, std::size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.type == Token::Type::kName || token.type == Token::Type::kSymbol) &&
           std::find(words.begin(), words.end(), token.text) != words.end();
  }
  bool accept(std::string_view word) {
    const bool found = sees({word});
    if (found) ++at_;
    return found;
  }
  void expect(std::string_view word) {
    if (!accept(word)) refuse_token(word);
  }
  Value name() {
    if (peek().type != Token::Type::kName) refuse_token("a name");
    return Value(next().text);
  }

  void adopt(Node& parent, Node child) const {
    parent.depth = std::max(parent.depth, child.depth + 1);
    if (parent.depth > kDeepestTree) refuse("it nests too deeply");
    parent.children.push_back(std::move(child));
  }
  [[nodiscard]] Node leaf(Type type, Value value = {}) const {
    return {type, tokens_[std::min(at_, tokens_.size()) - (at_ > 0 ? 1 : 0)].line,
            std::move(value)};
  }
  [[nodiscard]] Node constant(Value value) const { return leaf(Type::kConstant, std::move(value)); }
  [[nodiscard]] Node above(Node child, Type type, Value value = {}) const {
    Node node = leaf(type, std::move(value));
    adopt(node, std::move(child));
    return node;
  }

  /// Statements, up to the name of one of the tags that end them.
  Node block(Words ends) {
    const Nesting nesting(*this);
    Node node = leaf(Type::kBlock);
    while (peek().type != Token::Type::kEnd) {
      if (peek().type == Token::Type::kText) {
        adopt(node, constant(Value(next().text)));
      } else if (accept("{{")) {
        adopt(node, tuple(&Parser::expression));
        expect("}}");
      } else {
        expect("{%");
        if (sees(ends)) return node;
        adopt(node, statement());
        expect("%}");
      }
    }
    if (ends.size() > 0) reject("line {}: this block has no {}", node.line, *ends.begin());
    return node;
  }

  Node body(Words ends) {
    expect("%}");
    return block(ends);
  }

  /// A body that `break` and `continue` cannot leave, and its closing tag's name.
  Node closed_body(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Node node = body({end});
    loops_ = loops;
    expect(end);
    return node;
  }

  Node statement() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro_statement();
    if (accept("generation")) return above(closed_body("endgeneration"), Type::kGeneration);
    if (loops_ > 0 && accept("break")) return leaf(Type::kBreak);
    if (loops_ > 0 && accept("continue")) return leaf(Type::kContinue);
    refuse(fmt::format("kiln cannot run {{% {:.40} %}} here", peek().text));
  }

  Node if_statement() {
    Node node = leaf(Type::kIf);
    for (bool more = true; more; more = accept("elif")) {
      adopt(node, tuple(&Parser::disjunction));
      adopt(node, body({"endif", "elif", "else"}));
    }
    if (accept("else")) {
      adopt(node, constant(Value::boolean(true)));
      adopt(node, body({"endif"}));
    }
    expect("endif");
    return node;
  }

  Node for_statement() {
    Node node = above(tuple(&Parser::target), Type::kFor);
    expect("in");
    adopt(node, tuple(&Parser::disjunction));
    adopt(node, accept("if") ? expression() : constant(Value::boolean(true)));
    ++loops_;
    adopt(node, body({"endfor", "else"}));
    --loops_;
    adopt(node, accept("else") ? body({"endfor"}) : leaf(Type::kBlock));
    expect("endfor");
    return node;
  }

  Node set_statement() {
    Node node = above(tuple(&Parser::target), Type::kSet);
    adopt(node, accept("=") ? tuple(&Parser::expression) : closed_body("endset"));
    return node;
  }

  Node macro_statement() {
    Node node = leaf(Type::kMacro, name());
    expect("(");
    while (continues(")", node.children.empty())) {
      const Value parameter = name();
      adopt(node, above(accept("=") ? expression() : constant(parameter.as(Kind::kUndefined)),
                        Type::kKeyword, parameter));
    }
    adopt(node, closed_body("endmacro"));
    return node;
  }

  /// What can be assigned to: a name, a namespace's attribute, or several in parentheses.
  Node target() {
    const Nesting nesting(*this);
    if (accept("(")) {
      Node node = tuple(&Parser::target);
      expect(")");
      return node;
    }
    Node node = leaf(Type::kName, name());
    if (accept(".")) return above(std::move(node), Type::kAttribute, name());
    return node;
  }

  /// Steps over the comma before a list's next item, or else over its end.
  bool continues(std::string_view end, bool is_first) {
    if (!is_first && !sees({end})) expect(",");
    return !accept(end);
  }

  /// One item, or a tuple of them if there are commas.
  Node tuple(Node (Parser::*item)()) {
    Node node = (this->*item)();
    if (!sees({","})) return node;
    node = above(std::move(node), Type::kTuple);
    while (accept(",") && !sees({")", "}}", "%}"})) adopt(node, (this->*item)());
    return node;
  }

  Node expression() {
    const Nesting nesting(*this);
    Node node = disjunction();
    while (accept("if")) {
      node = above(std::move(node), Type::kConditional);
      adopt(node, disjunction());
      adopt(node, accept("else") ? expression() : constant({}));
    }
    return node;
  }

  /// Operands that are joined from left to right.
  Node chain(Type type, Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (sees(operators)) {
      node = above(std::move(node), type, Value(next().text));
      adopt(node, (this->*operand)());
    }
    return node;
  }

  // From the loosest binding to the tightest.
  Node disjunction() { return chain(Type::kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Type::kAnd, {"and"}, &Parser::negation); }
  Node negation() {
    if (!accept("not")) return comparison();
    const Nesting nesting(*this);
    return above(negation(), Type::kNot);
  }
  [[nodiscard]] bool sees_comparison() const {
    return sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1));
  }
  /// a < b < c becomes a < b and b < c.
  Node comparison() {
    Node left = sum();
    std::optional<Node> all;
    while (sees_comparison()) {
      const bool is_negated = accept("not");
      Node node = above(std::move(left), Type::kOperator, Value(next().text));
      const int64_t chains_before = chains_;
      adopt(node, sum());
      left = Node();
      if (sees_comparison()) {
        // The middle operand is copied, so nested chains would grow exponentially.
        if (chains_++ != chains_before) refuse("kiln cannot run nested chains of comparisons");
        left = node.children.back();
      }
      if (is_negated) node = above(std::move(node), Type::kNot);
      if (all) {
        all = above(std::move(*all), Type::kAnd, Value("and"));
        adopt(*all, std::move(node));
      } else {
        all = std::move(node);
      }
    }
    return all ? std::move(*all) : std::move(left);
  }
  Node sum() { return chain(Type::kOperator, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Type::kOperator, {"~"}, &Parser::product); }
  Node product() { return chain(Type::kOperator, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(Type::kOperator, {"**"}, &Parser::filtered); }

  Node filtered() {
    Node node = with_sign();
    while (sees({"|", "is"})) {
      if (accept("is")) {
        node = test(std::move(node));
        continue;
      }
      expect("|");
      node = above(std::move(node), Type::kFilter, name());
      if (accept("(")) arguments(node);
    }
    return node;
  }

  Node test(Node value) {
    const bool is_negated = accept("not");
    Node node = above(std::move(value), Type::kTest, name());
    const bool is_symbol = peek().type == Token::Type::kSymbol;
    if (accept("(")) {
      arguments(node);
    } else if (is_symbol ? sees({"[", "{"}) : !sees({"else", "or", "and"})) {
      adopt(node, with_postfix());
    }
    if (is_negated) return above(std::move(node), Type::kNot);
    return node;
  }

  Node with_sign() {
    if (!sees({"-", "+"})) return with_postfix();
    const Nesting nesting(*this);
    Node node = above(constant(Value::integer(0)), Type::kOperator, Value(next().text));
    adopt(node, with_sign());
    return node;
  }

  Node with_postfix() {
    Node node = primary();
    while (sees({".", "[", "("})) {
      if (accept("(")) {
        node = above(std::move(node), Type::kCall);
        arguments(node);
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else if (next(); peek().type == Token::Type::kNumber) {
        node = above(std::move(node), Type::kItem);
        adopt(node, primary());
      } else {
        node = above(std::move(node), Type::kAttribute, name());
      }
    }
    return node;
  }

  Node subscript(Node object) {
    const auto bound = [&] { return sees({":", "]"}) ? constant(Value::none()) : expression(); };
    Node node = above(std::move(object), Type::kItem);
    adopt(node, bound());
    if (accept(":")) {
      node.type = Type::kSlice;
      adopt(node, bound());
      adopt(node, accept(":") ? bound() : constant(Value::none()));
    }
    expect("]");
    return node;
  }

  void arguments(Node& call) {
    for (bool is_first = true; continues(")", is_first); is_first = false) {
      if (sees({"*"})) refuse("kiln cannot run * before an argument");
      if (accept("**")) {
        adopt(call, above(expression(), Type::kKeywords));
        continue;
      }
      if (!sees({"="}, 1)) {
        adopt(call, expression());
        continue;
      }
      const Value keyword = name();
      expect("=");
      adopt(call, above(expression(), Type::kKeyword, keyword));
    }
  }

  Node primary() {
    if (sees({"true", "True", "false", "False"}))
      return constant(Value::boolean(next().text.size() == 4));
    if (accept("none") || accept("None")) return constant(Value::none());
    if (peek().type == Token::Type::kName) return leaf(Type::kName, name());
    if (peek().type == Token::Type::kNumber) return number();
    if (peek().type == Token::Type::kString) {
      std::string text;
      while (peek().type == Token::Type::kString) text += next().text;
      return constant(Value(text));
    }
    if (accept("(")) {
      Node node = sees({")"}) ? leaf(Type::kTuple) : tuple(&Parser::expression);
      expect(")");
      return node;
    }
    return list_or_dict();
  }

  Node number() {
    const std::string& text = next().text;
    if (text.find_first_of(".eE") != std::string::npos) {
      if (const auto real = parse_exactly<double>(text)) return constant(Value::real(*real));
    } else if (const auto whole = parse_exactly<int64_t>(text)) {
      return constant(Value::integer(*whole));
    }
    refuse("a number is too large");
  }

  Node list_or_dict() {
    if (!sees({"[", "{"})) refuse_token("a value");
    const bool is_dict = next().text == "{";
    Node node = leaf(is_dict ? Type::kDict : Type::kList);
    while (continues(is_dict ? "}" : "]", node.children.empty())) {
      adopt(node, expression());
      if (!is_dict) continue;
      expect(":");
      adopt(node, expression());
    }
    return node;
  }

  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  int nesting_ = 0;
  int loops_ = 0;
  int64_t chains_ = 0;  ///< The middle operands of chained comparisons so far.
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).whole(); }

}  // namespace kiln::jinja
// NOLINTEND(misc-no-recursion)
