/// Which matrices are updated together, and how much working memory that takes.
#pragma once

#include <span>
#include <vector>

#include "matrix/rule.h"

namespace schuss::matrix {

/// A parameter as one rank sees it.
struct RoundMember {
  const Rule* rule;
  Shape local, whole;
  int owner;
  bool owned;
  /// How many ranks have a copy and not a shard. Each of them holds what all the owners work on.
  i64 copies;
};

/// Positions among the members.
using Round = std::vector<std::size_t>;

/// For the members of one device and one courier, if they `travel`. Every rank of the courier comes to the
/// same rounds, since they follow from whole shapes and owners alone.
std::vector<Round> rounds_of(std::span<const RoundMember> members, Device device, bool travel);

/// What the fp32 copy of a tensor takes of the block of working memory.
i64 aligned_floats(const Shape& shape);
/// The fp32 copy of this rank's part, and on the owner of a sharded matrix that of the whole. A rule that
/// reads the weight has these twice.
i64 copy_floats(const RoundMember& member);

/// In floats, the most that any round takes.
struct RoundMemory {
  i64 block = 0;
  i64 host = 0;  ///< What the host allocates itself.

  void make_room(const MatrixContext& context, std::span<const RoundMember> members, const Round& round,
                 bool travel);
};

}  // namespace schuss::matrix
