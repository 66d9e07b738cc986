/// A schedule as a flat program over a few numbered slots, so that a GPU thread can run it as well.
#pragma once

#include "decide/clock.h"
#include "lane/base.h"

namespace schuss {

/// One instruction. Most replace the number in `slot`, which starts as a position, by a function of it.
/// A table begins with `steps` or `tokens` and ends with `finish`; jumps count from its beginning.
struct ScheduleNode {
  enum Op : u8 {
    steps,   ///< Reads the clock; `other` is 1 if the step being decided counts.
    tokens,  ///< The same, in the caller's tokens.
    constant,
    linear,
    cosine,
    power,
    polynomial,
    exponential,
    logarithm,
    repeat,  ///< This and the next three take their operand from `length`.
    stair,
    shift,
    scale,
    copy,  ///< This and the next three take their operand from the slot `other`.
    maximum,
    product,
    sum,
    jump,        ///< Goes on at the node `other`.
    jump_from,   ///< The same, if the position is at least `length`.
    jump_after,  ///< The same, if it is above `length`.
    finish,
  };
  static constexpr int kSlots = 32;

  Op op;
  u8 slot;
  bool hold;           ///< A shape gives `end` from `length` on.
  bool count_skipped;  ///< The clock includes skipped steps.
  i32 other;
  double start, end, length, exponent;
};

SCHUSS_INLINE double shape_value(const ScheduleNode& shape, double x) {
  constexpr double kPi = 3.14159265358979323846;
  if (shape.hold && x >= shape.length) return shape.end;
  const double u = x / shape.length;
  const double rise = shape.end - shape.start;
  switch (shape.op) {
    case ScheduleNode::cosine:
      return shape.end - rise * (1 + cos(kPi * u)) / 2;
    case ScheduleNode::power:
      return shape.start + rise * pow(u, shape.exponent);
    case ScheduleNode::polynomial:
      return shape.end - rise * pow(1 - u, shape.exponent);
    case ScheduleNode::exponential:
      return shape.start * pow(shape.end / shape.start, u);
    case ScheduleNode::logarithm:
      return shape.start + rise * log(1 + x) / log(1 + shape.length);
    default:
      return shape.start + rise * u;
  }
}

/// The factor for the step that `clock` is about to decide.
SCHUSS_INLINE double evaluate_schedule(const ScheduleNode* nodes, const Clock& clock) {
  double slots[ScheduleNode::kSlots] = {};
  for (i32 next = 0;;) {
    const ScheduleNode& node = nodes[next++];
    double& x = slots[node.slot];
    switch (node.op) {
      case ScheduleNode::steps:
        x = static_cast<double>((node.count_skipped ? clock.attempts : clock.updates) + node.other);
        break;
      case ScheduleNode::tokens:
        x = static_cast<double>((node.count_skipped ? clock.attempt_tokens : clock.update_tokens) +
                                node.other * clock.batch_tokens);
        break;
      case ScheduleNode::constant:
        x = node.end;
        break;
      case ScheduleNode::repeat:
        x -= floor(x / node.length) * node.length;
        break;
      case ScheduleNode::stair:
        x = floor(x / node.length) * node.length;
        break;
      case ScheduleNode::shift:
        x += node.length;
        break;
      case ScheduleNode::scale:
        x *= node.length;
        break;
      case ScheduleNode::copy:
        x = slots[node.other];
        break;
      case ScheduleNode::maximum:
        x = greater(x, slots[node.other]);
        break;
      case ScheduleNode::product:
        x *= slots[node.other];
        break;
      case ScheduleNode::sum:
        x += slots[node.other];
        break;
      case ScheduleNode::jump:
        next = node.other;
        break;
      case ScheduleNode::jump_from:
        if (x >= node.length) next = node.other;
        break;
      case ScheduleNode::jump_after:
        if (x > node.length) next = node.other;
        break;
      case ScheduleNode::finish:
        return greater(0.0, x);
      default:
        x = shape_value(node, x);
    }
  }
}

}  // namespace schuss
