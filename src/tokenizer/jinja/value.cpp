#include "tokenizer/jinja/value.h"

#include <array>
#include <bit>

#include "core/check.h"

// NOLINTBEGIN(misc-no-recursion): `account_for` limits how deeply values nest.
namespace kiln::jinja {

struct Value::Contents {
  Text text;
  std::vector<Value> keys, items;
  std::size_t weight = 0;
  int depth = 0;
};

Value::Value(Text text) : kind_(Kind::kString), contents_(std::make_shared<Contents>()) {
  spend(2 * kStepCost);
  contents_->weight = text.size();
  contents_->text = std::move(text);
}

Value Value::real(double value, std::string_view spelling) {
  return (spelling.empty() ? Value() : Value(spelling))
      .as(Kind::kFloat, std::bit_cast<int64_t>(value));
}

Value Value::list(std::vector<Value> items, Kind kind) {
  Value result = Value(Text()).as(kind);
  for (const Value& item : items) result.account_for(item);
  result.contents_->items = std::move(items);
  return result;
}

Value Value::dict(const std::vector<Value>& keys, const std::vector<Value>& items, Kind kind) {
  Value result = Value(Text()).as(kind);
  for (std::size_t i = 0; i < keys.size(); ++i) result.assign(keys[i], items[i]);
  return result;
}

Value Value::function(std::string_view name, std::vector<Value> object) {
  Value result = Value(name).as(Kind::kFunction);
  result.contents_->items = std::move(object);
  return result;
}

Value Value::as(Kind kind, int64_t number) const {
  Value result(kind, number);
  result.contents_ = contents_;
  return result;
}

const Value::Contents& Value::contents() const {
  static const Contents none;
  return contents_ ? *contents_ : none;
}

const Text& Value::text() const { return contents().text; }
const std::vector<Value>& Value::items() const { return contents().items; }
const std::vector<Value>& Value::keys() const { return contents().keys; }
std::size_t Value::weight() const { return kStepCost + contents().weight; }

void Value::account_for(const Value& part) const {
  constexpr int kDeepest = 100;
  spend(kStepCost);
  if (part.kind_ >= Kind::kNamespace)
    reject("kiln cannot keep {} in {}", part.described(), described());
  if (is(Kind::kNamespace)) return;
  contents_->weight += part.weight();
  contents_->depth = std::max(contents_->depth, part.contents().depth + 1);
  if (contents_->depth > kDeepest) reject("lists and dicts nest more than {} deep", kDeepest);
  if (contents_->weight > kLargestValue)
    reject("{} grows beyond {} MiB, which is the limit", described(), kLargestValue >> 20);
}

bool Value::is_true() const {
  if (is(Kind::kGenerator) || kind_ >= Kind::kNamespace) return true;
  if (is_number()) return to_double() != 0;
  return !is_null() && (!bytes().empty() || !items().empty());
}

double Value::to_double() const {
  return is(Kind::kFloat) ? std::bit_cast<double>(number_) : static_cast<double>(number_);
}

const Value* Value::find(const Value& key) const {
  for (std::size_t i = 0; i < keys().size(); ++i) {
    if (keys()[i] == key) return &items()[i];
  }
  return nullptr;
}

Value Value::operator[](std::string_view key) const {
  for (std::size_t i = 0; i < keys().size(); ++i) {
    if (keys()[i].bytes() == key) return items()[i];
  }
  return {};
}

void Value::assign(const Value& key, const Value& item) const {
  account_for(item);
  if (const Value* old = find(key)) {
    contents_->items[old - items().data()] = item;
    return;
  }
  // Keys are searched one by one.
  constexpr std::size_t kMostKeys = 4096;
  if (keys().size() == kMostKeys) reject("an object has more than {} keys", kMostKeys);
  account_for(key);
  contents_->keys.push_back(key);
  contents_->items.push_back(item);
}

std::vector<Value> Value::elements() const {
  spend(kStepCost * items().size());
  if (is_list() || is(Kind::kUndefined)) return items();
  if (is(Kind::kDict)) return keys();
  if (!is(Kind::kString)) reject("cannot loop over {}", described());
  const std::vector<std::size_t> starts = text().character_starts();
  std::vector<Value> characters;
  for (std::size_t i = 1; i < starts.size(); ++i)
    characters.emplace_back(text().part(starts[i - 1], starts[i]));
  return characters;
}

Value Value::with_origin(Origin origin) const {
  if (!contents_) return *this;
  Value result(kind_, number_);
  result.contents_ = std::make_shared<Contents>(*contents_);
  result.contents_->text.origins.assign(bytes().size(), origin);
  for (Value& key : result.contents_->keys) key = key.with_origin(origin);
  for (Value& item : result.contents_->items) item = item.with_origin(origin);
  return result;
}

bool Value::operator==(const Value& other) const {
  spend(4);
  if (is_whole() && other.is_whole()) return number_ == other.number_;
  if (is_number() && other.is_number()) return to_double() == other.to_double();
  if (kind_ != other.kind_) return false;
  if (is_null()) return true;
  if (kind_ >= Kind::kNamespace) return contents_ == other.contents_;
  if (bytes().size() != other.bytes().size() || items().size() != other.items().size())
    return false;
  spend(bytes().size());
  for (std::size_t i = 0; i < items().size(); ++i) {
    const Value* twin = is(Kind::kDict) ? other.find(keys()[i]) : &other.items()[i];
    if (twin == nullptr || *twin != items()[i]) return false;
  }
  return bytes() == other.bytes();
}

bool Value::is_less(const Value& other) const {
  spend(4 + std::min(bytes().size(), other.bytes().size()));
  if (is_whole() && other.is_whole()) return number_ < other.number_;
  if (is_number() && other.is_number()) return to_double() < other.to_double();
  if (kind_ != other.kind_ || !(is(Kind::kString) || is_list()))
    reject("cannot compare {} with {}", described(), other.described());
  for (std::size_t i = 0; i < std::min(items().size(), other.items().size()); ++i) {
    if (items()[i] != other.items()[i]) return items()[i].is_less(other.items()[i]);
  }
  return bytes() < other.bytes() || items().size() < other.items().size();
}

std::string Value::described() const {
  constexpr std::array kNames{"nothing",     "none",   "a boolean",  "an integer",  "a float",
                              "a string",    "a list", "a tuple",    "a generator", "a dict",
                              "a namespace", "a loop", "a function", "a macro"};
  if (is(Kind::kUndefined) && !bytes().empty())
    return fmt::format("the undefined \"{:.60}\"", bytes());
  return kNames.at(static_cast<std::size_t>(kind_));
}

int64_t Value::expect_whole() const {
  if (!is_whole()) reject("expected an integer, found {}", described());
  return number_;
}

const Text& Value::expect_text() const {
  if (!is(Kind::kString)) reject("expected a string, found {}", described());
  return text();
}

}  // namespace kiln::jinja
// NOLINTEND(misc-no-recursion)
