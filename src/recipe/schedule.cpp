#include "recipe/schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "options/fields.h"
#include "recipe/named_schedules.h"
#include "schuss/schedule.h"

namespace schuss {

struct CompiledSchedule {
  std::string key;
  std::vector<ScheduleNode> nodes;
  Value checked;
  ScheduleUnit unit;
  double extent = 0;  ///< The position at which the last stage ends.
  double peak = 0;    ///< As Part has it.
};

namespace {

using Node = ScheduleNode;

constexpr int kMaxDepth = 12;
constexpr int kMaxParts = 10'000;
static_assert(2 * kMaxDepth < Node::kSlots, "each level of max, product or sum takes two slots");

constexpr Range kPositive{.low = 0, .open_low = true};

/// What compiling a schedule, or a part of one, gives besides nodes.
struct Part {
  Value checked;
  double extent = 0;
  /// Whether `extent` is a length that the user stated, so that a next stage can start there.
  bool has_length = false;
  /// The largest value that a shape states and the schedule gives as it is.
  double peak = 0;
};

/// Appends nodes that turn the position in a slot into a schedule's value, using only higher slots.
class Compiler {
 public:
  explicit Compiler(CompiledSchedule& result) : nodes_(result.nodes), unit_(result.unit) {}

  Part outermost(const std::string& key, const Value& definition) {
    nodes_.push_back({.op = Node::steps});
    Part part;
    if (definition.get_if<Dict>() != nullptr) {
      Fields fields(key, definition);
      position(fields);
      part = dictionary(fields, 0, {"unit", "first_step", "count_skipped", "tokens_per_step", "stage"});
    } else if (definition.is_none()) {
      nodes_.push_back({.op = Node::constant, .end = 1});
    } else {
      part = any(key, definition, 0);
    }
    nodes_.push_back({.op = Node::finish});
    return part;
  }

 private:
  void position(Fields& fields) {
    unit_.tokens = fields.choice("unit", {"steps", "tokens"}) == 1;
    nodes_[0].other = static_cast<i32>(fields.count("first_step", {.low = 0, .high = 1}).value_or(0));
    nodes_[0].count_skipped = fields.flag("count_skipped", false);
    fields.texts("stage");  // Only a load looks at it.
    if (!fields.has("tokens_per_step")) {
      if (unit_.tokens) nodes_[0].op = Node::tokens;
      return;
    }
    if (!unit_.tokens) fields.refuse("has 'tokens_per_step'. Add 'unit: tokens', or remove it.");
    const Value tokens = running_tokens(fields);
    unit_.tokens_after.emplace(tokens, fields.name("tokens_per_step"));
    generated(fields, tokens, 0);
  }

  /// The tokens in the first x steps, as a schedule: one straight line for each batch size.
  static Value running_tokens(Fields& fields) {
    List lines;
    List milestones;
    double steps = 0;
    double tokens = 0;
    fields.each("tokens_per_step", [&](const std::string& path, const Value& item) -> Value {
      const auto* pair = item.get_if<List>();
      if (lines.size() != milestones.size() || (pair != nullptr && pair->size() != 2)) refuse_sizes(fields);
      const std::int64_t size = read_count(path, pair != nullptr ? pair->back() : item, kPositive);
      lines.emplace_back(Dict{
          {"shape", "linear"}, {"start", tokens}, {"end", tokens + size}, {"length", 1}, {"hold", false}});
      if (pair == nullptr) return size;
      const std::int64_t count = read_count(path, pair->front());
      tokens += static_cast<double>(count) * size;
      milestones.emplace_back(steps += count);
      return List{count, size};
    });
    if (lines.size() == milestones.size()) refuse_sizes(fields);
    return Dict{{"sequence", lines}, {"milestones", milestones}};
  }

  [[noreturn]] static void refuse_sizes(const Fields& fields) {
    fields.refuse("needs as 'tokens_per_step' a number, or [steps, tokens] pairs and then a number.");
  }

  Part any(const std::string& path, const Value& definition, u8 slot) {
    if (++parts_ > kMaxParts) throw Error("'" + path + "' is past the limit of 10,000 parts. Shorten it.");
    if (definition.get_if<Dict>() != nullptr) {
      Fields fields(path, definition);
      return dictionary(fields, slot, {});
    }
    const auto* text = definition.get_if<std::string>();
    if (text != nullptr && text->find_first_of("0123456789") == std::string::npos) {
      throw Error("'" + path + "' must be a dictionary or a number. Write {name: " + *text + ", ...}.");
    }
    const double value = read_number(path, definition, {.low = 0});
    nodes_.push_back({.op = Node::constant, .slot = slot, .end = value});
    return {.checked = tidy_number(value), .peak = value};
  }

  /// Compiles shapes that stand for something the user wrote. Their nesting is not the user's.
  Part generated(const Fields& fields, const Value& shapes, u8 slot) {
    const int depth = std::exchange(depth_, 0);
    Part part = any(fields.name("stages"), shapes, slot);
    depth_ = depth;
    return part;
  }

  Part dictionary(Fields& fields, u8 slot, const Names& outer_keys) {
    if (++depth_ > kMaxDepth) fields.refuse("is nested more than 12 levels deep. Flatten it.");
    const Names keys = Names{"repeat", "stair", "offset", "scale"} + outer_keys;
    const std::optional<double> period = fields.number("repeat", kPositive);
    const std::optional<double> stair = fields.number("stair", kPositive);
    const double offset = fields.number("offset", {.low = 0}).value_or(0);
    if (period) nodes_.push_back({.op = Node::repeat, .slot = slot, .length = *period});
    if (stair) nodes_.push_back({.op = Node::stair, .slot = slot, .length = *stair});
    if (offset != 0) nodes_.push_back({.op = Node::shift, .slot = slot, .length = offset});

    Part part = body(fields, slot, keys);
    if (const auto scale = fields.number("scale", {.low = 0})) {
      nodes_.push_back({.op = Node::scale, .slot = slot, .length = *scale});
      part.peak = 0;
    }
    --depth_;
    // What repeats has no end; a few periods show all of it.
    const double extent = period ? 3 * *period : std::max(0.0, part.extent - offset);
    return {fields.checked(), extent, part.has_length && !period, part.peak};
  }

  Part body(Fields& fields, u8 slot, const Names& keys) {
    if (fields.has("name")) {
      const Expansion named = expand_named(fields, unit_, keys);
      const Part part = generated(fields, named.shapes, slot);
      return {{}, named.total.value_or(part.extent), named.total.has_value(), part.peak};
    }
    if (fields.has("shape")) return shape(fields, slot, keys);
    if (fields.has("sequence")) return sequence(fields, slot, keys);
    if (fields.has("compose")) return compose(fields, slot, keys);
    if (fields.has("max")) return combine(fields, "max", Node::maximum, slot, keys);
    if (fields.has("product")) return combine(fields, "product", Node::product, slot, keys);
    if (fields.has("sum")) return combine(fields, "sum", Node::sum, slot, keys);
    fields.refuse("needs one of 'name', 'shape', 'sequence', 'max', 'product', 'sum' and 'compose', but is " +
                  Value(fields.given()).repr() + ".");
  }

  Part shape(Fields& fields, u8 slot, const Names& keys) {
    const Names shapes{"constant", "linear", "cosine", "power", "polynomial", "exponential", "log"};
    Node node{.op = static_cast<Node::Op>(Node::constant + fields.choice("shape", shapes)), .slot = slot};
    const bool has_exponent = node.op == Node::power || node.op == Node::polynomial;
    Names own = node.op == Node::constant ? Names{"value"} : Names{"start", "end"};
    if (has_exponent) own.emplace_back("exponent");
    if (node.op != Node::constant && node.op != Node::polynomial) own.emplace_back("hold");
    fields.allow_only(Names{"shape", "length"} + own + keys);

    const std::optional<double> length = fields.number("length", {.low = 0});
    node.length = length.value_or(0);
    if (node.op == Node::constant) {
      node.end = fields.number("value", {.low = 0}).value_or(1);
    } else {
      if (!length) fields.refuse("needs a 'length'.");
      node.start = fields.number("start").value_or(1);
      node.end = fields.number("end").value_or(0);
      node.hold = fields.flag("hold", true) || node.length == 0;
      node.exponent =
          fields.number("exponent", node.op == Node::power ? Range{} : Range{.low = 0}).value_or(1);
    }
    if (node.op == Node::exponential && !(node.start > 0 && node.end >= 0)) {
      fields.refuse("is exponential, so its 'start' must be above 0 and its 'end' at least 0.");
    }
    if (node.exponent < 0 && fields.number("offset").value_or(0) == 0) {
      fields.refuse("has a negative 'exponent', so it is infinite at position 0. Add an 'offset' above 0.");
    }
    nodes_.push_back(node);
    // With a negative exponent, `start` is only approached.
    return {{}, node.length, length.has_value(), node.exponent < 0 ? 0 : std::max(node.start, node.end)};
  }

  static const List& parts_of(const Fields& fields, const std::string& key) {
    const auto* parts = fields.given().at(key).get_if<List>();
    if (parts == nullptr || parts->empty()) fields.refuse("needs a list of schedules as '" + key + "'.");
    return *parts;
  }

  Part sequence(Fields& fields, u8 slot, const Names& keys) {
    fields.allow_only(Names{"sequence", "milestones", "boundary"} + keys);
    const List& stages = parts_of(fields, "sequence");
    const bool earlier = fields.choice("boundary", {"later", "earlier"}) == 1;
    std::vector<double> milestones;
    fields.each("milestones", [&](const std::string& path, const Value& item) {
      milestones.push_back(read_number(path, item, {.low = milestones.empty() ? 0 : milestones.back()}));
      return tidy_number(milestones.back());
    });
    if (fields.has("milestones") && milestones.size() + 1 != stages.size()) {
      fields.refuse("has " + std::to_string(stages.size()) + " stages, so it needs " +
                    std::to_string(stages.size() - 1) + " 'milestones', not " +
                    std::to_string(milestones.size()) + ".");
    }

    List checked;
    Part stage;
    double begin = 0;
    double peak = 0;
    std::vector<std::size_t> exits;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const bool last = i + 1 == stages.size();
      const std::size_t test = nodes_.size();
      if (!last) nodes_.push_back({.op = earlier ? Node::jump_after : Node::jump_from, .slot = slot});
      if (begin != 0) nodes_.push_back({.op = Node::shift, .slot = slot, .length = -begin});
      stage = any(fields.name("sequence", i), stages[i], slot);
      checked.push_back(std::move(stage.checked));
      peak = std::max(peak, stage.peak);
      if (last) break;
      if (milestones.empty() && !stage.has_length) {
        fields.refuse("cannot tell where stage " + std::to_string(i) +
                      " ends. Give that a 'length', or add 'milestones'.");
      }
      begin = milestones.empty() ? begin + stage.extent : milestones[i];
      exits.push_back(nodes_.size());
      nodes_.push_back({.op = Node::jump});
      nodes_[test].length = begin;
      nodes_[test].other = static_cast<i32>(nodes_.size());
    }
    for (const std::size_t exit : exits) nodes_[exit].other = static_cast<i32>(nodes_.size());
    fields.keep("sequence", std::move(checked));
    return {{}, begin + stage.extent, stage.has_length, peak};
  }

  Part compose(Fields& fields, u8 slot, const Names& keys) {
    fields.allow_only(Names{"compose"} + keys);
    const List& parts = parts_of(fields, "compose");
    if (parts.size() != 2) fields.refuse("needs two schedules as 'compose': the outer, then the inner.");
    const Part inner = any(fields.name("compose", 1), parts[1], slot);
    const Part outer = any(fields.name("compose", 0), parts[0], slot);
    fields.keep("compose", List{outer.checked, inner.checked});
    return {{}, std::max(inner.extent, outer.extent), false, outer.peak};
  }

  Part combine(Fields& fields, const std::string& key, Node::Op op, u8 slot, const Names& keys) {
    fields.allow_only(Names{key} + keys);
    parts_of(fields, key);
    const u8 total = slot + 1;
    u8 target = total;
    double extent = 0;
    double peak = 0;
    fields.each(key, [&](const std::string& path, const Value& item) {
      nodes_.push_back({.op = Node::copy, .slot = target, .other = slot});
      Part part = any(path, item, target);
      if (target != total) nodes_.push_back({.op = op, .slot = total, .other = target});
      target = total + 1;
      extent = std::max(extent, part.extent);
      if (op == Node::maximum) peak = std::max(peak, part.peak);
      return std::move(part.checked);
    });
    nodes_.push_back({.op = Node::copy, .slot = slot, .other = total});
    return {{}, extent, false, peak};
  }

  std::vector<Node>& nodes_;
  ScheduleUnit& unit_;
  int depth_ = 0;
  int parts_ = 0;
};

CompiledSchedule compile(std::string_view key, const Value& definition) {
  CompiledSchedule result{.key = std::string(key)};
  Part part = Compiler(result).outermost(result.key, definition);
  result.checked = std::move(part.checked);
  result.extent = part.extent;
  result.peak = part.peak;
  return result;
}

}  // namespace

std::vector<ScheduleNode> compile_schedule(std::string_view key, const Value& definition) {
  return compile(key, definition).nodes;
}

Value checked_schedule(std::string_view key, const Value& definition) {
  return compile(key, definition).checked;
}

double largest_value(std::string_view key, const Value& definition) {
  const CompiledSchedule schedule = compile(key, definition);
  double largest = schedule.peak;
  const auto sample = [&](double position) {
    const auto at = i64(lesser(position, 0x1p62));
    largest = greater(largest, evaluate_schedule(schedule.nodes.data(), {at, at, at, at}));
  };
  for (const Node& node : schedule.nodes) {
    for (const double shift : {-1, 0, 1}) sample(greater(std::abs(node.length) + shift, 0.0));
  }
  for (int i = 0; i < 8 * 48; ++i) sample(std::exp2(i / 8.0) - 1);
  return largest;
}

Schedule::Schedule(const Value& definition, std::string_view key)
    : compiled_(std::make_shared<CompiledSchedule>(compile(key, definition))) {}

double Schedule::at(std::int64_t updates, std::optional<std::int64_t> tokens_per_step) const {
  const Node* nodes = compiled_->nodes.data();
  if (counts_tokens(nodes) && !tokens_per_step) {
    throw Error("'" + compiled_->key + "' counts tokens. Say how many a step has, as 'tokens_per_step'.");
  }
  const i64 batch = counts_tokens(nodes) ? read_count("tokens_per_step", tokens_per_step.value_or(0)) : 0;
  if (updates < 0 || updates >= std::numeric_limits<i64>::max() / std::max<i64>(1, batch)) {
    throw Error("A run cannot have made " + std::to_string(updates) + " updates. Count from 0.");
  }
  return evaluate_schedule(nodes, {updates, updates, updates * batch, updates * batch, batch});
}

std::optional<std::int64_t> Schedule::horizon() const {
  const double extent = std::min(compiled_->extent, 0x1p62);
  if (extent == 0 || counts_tokens(compiled_->nodes.data())) return std::nullopt;
  const std::optional<Schedule>& tokens_after = compiled_->unit.tokens_after;
  auto enough = static_cast<std::int64_t>(std::ceil(extent));
  for (std::int64_t too_few = 0; tokens_after && enough - too_few > 1;) {
    const std::int64_t middle = too_few + (enough - too_few) / 2;
    (tokens_after->at(middle) >= extent ? enough : too_few) = middle;
  }
  return enough;
}

}  // namespace schuss
