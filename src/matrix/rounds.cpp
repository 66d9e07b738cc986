#include "matrix/rounds.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace schuss::matrix {

std::vector<Round> rounds_of(std::span<const RoundMember> members, Device device, bool travel) {
  // What an owner takes on at a time. On one CPU, little enough to stay in the cache from sweep to sweep.
  const i64 limit = device.kind == Device::cpu && !travel ? 4 << 20 : 64 << 20;
  // By size, so that equal shapes meet, and so that owners have about as much to do in each round.
  std::vector<std::size_t> order(members.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return members[i].whole.elements(); });

  struct Load {
    std::size_t round = 0;
    i64 elements = 0;
  };
  std::map<int, Load> by_owner;
  std::vector<Round> rounds;
  for (const std::size_t i : order) {
    const i64 elements = members[i].whole.elements() * members[i].copies;
    Load& load = by_owner[members[i].owner];
    if (load.elements > 0 && load.elements + elements > limit) load = {load.round + 1, 0};
    load.elements += elements;
    rounds.resize(std::max(rounds.size(), load.round + 1));
    rounds[load.round].push_back(i);
  }
  return rounds;
}

i64 aligned_floats(const Shape& shape) {
  return MatrixContext::kAlignment * ceil_div(shape.elements(), MatrixContext::kAlignment);
}

i64 copy_floats(const RoundMember& member) {
  const i64 whole = member.owned && member.local != member.whole ? aligned_floats(member.whole) : 0;
  return (member.rule->sweeps.copies_weight ? 2 : 1) * (aligned_floats(member.local) + whole);
}

void RoundMemory::make_room(const MatrixContext& context, std::span<const RoundMember> members,
                            const Round& round, bool travel) {
  std::pair<const Rule*, Shape> known = {};
  WorkingMemory one;
  i64 copies = 0;
  i64 batch = 0;
  i64 update = 0;
  for (const std::size_t i : round) {
    const RoundMember& member = members[i];
    copies += copy_floats(member);
    if (!member.owned) continue;
    const std::pair kind(member.rule, member.whole);
    if (std::exchange(known, kind) != kind) one = member.rule->memory_of(context, member.whole);
    batch += one.batch;
    update = greater(update, one.update);
    host = greater(host, one.host);
  }
  block = greater(block, copies + greater(batch, update));
  if (travel) host = greater(host, 2 * copies);  // To send and to receive.
}

}  // namespace schuss::matrix
