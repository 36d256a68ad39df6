#include "tokenizer/jinja/parse_json.h"

#include "system/json.h"

namespace kiln::jinja {
namespace {

/// Takes the events of the JSON library's parser.
class ValueBuilder {
 public:
  explicit ValueBuilder(bool drop_nulls) : drop_nulls_(drop_nulls) {}

  bool null() {
    if (!drop_nulls_ || open_.back().keys.empty()) return add(Value::none());
    open_.back().keys.pop_back();
    return true;
  }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(int64_t value) { return add(Value::integer(value)); }
  bool number_unsigned(uint64_t value) {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value))
                              : number_float(static_cast<double>(value), std::to_string(value));
  }
  bool number_float(double value, const std::string& text) {
    return add(Value::real(value, text.find_first_of(".eE") == std::string::npos ? text : ""));
  }
  bool string(const std::string& text) { return add(Value(text)); }
  bool key(const std::string& text) {
    open_.back().keys.emplace_back(text);
    return true;
  }
  bool start_object(std::size_t) { return open(); }
  bool start_array(std::size_t) { return open(); }
  bool end_object() { return close(Value::dict(open_.back().keys, open_.back().items)); }
  bool end_array() { return close(Value::list(std::move(open_.back().items))); }
  static bool binary(const ParsedJson::binary_t&) { return false; }
  static bool parse_error(std::size_t, const std::string&, const std::exception&) { return false; }

  [[nodiscard]] Value result() const { return open_[0].items.at(0); }

 private:
  struct Container {
    std::vector<Value> keys, items;
  };

  bool add(Value value) {
    // Longer than this, it would be refused when it closes.
    if (open_.back().items.size() > kLargestValue / kStepCost) return false;
    open_.back().items.push_back(std::move(value));
    return true;
  }
  bool open() {
    open_.emplace_back();
    return open_.size() < 1000;
  }
  bool close(Value value) {
    open_.pop_back();
    return add(std::move(value));
  }

  bool drop_nulls_;
  std::vector<Container> open_{1};
};

}  // namespace

Value parse_json(std::string_view text, bool drop_nulls) {
  ValueBuilder builder(drop_nulls);
  return ParsedJson::sax_parse(text, &builder) ? builder.result() : Value();
}

}  // namespace kiln::jinja
