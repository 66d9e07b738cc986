/// From a schedule's definition to the table that decide/schedule.h evaluates.
#pragma once

#include <string_view>
#include <vector>

#include "decide/schedule.h"
#include "schuss/value.h"

namespace schuss {

/// A self-contained table; none gives a constant 1. Throws Error, naming `key`, for a bad definition.
std::vector<ScheduleNode> compile_schedule(std::string_view key, const Value& definition);

/// The same definition with each value in its own type and spelling. Throws as compile_schedule does.
Value checked_schedule(std::string_view key, const Value& definition);

/// The most that a schedule reaches. Where arithmetic acts on the values of shapes, that is only sampled.
double largest_value(std::string_view key, const Value& definition);

/// Whether the table needs the caller to count each step's tokens.
inline bool counts_tokens(const ScheduleNode* nodes) { return nodes->op == ScheduleNode::tokens; }

}  // namespace schuss
