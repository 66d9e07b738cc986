#include "schuss/detail/matrix_costs.h"

#include <algorithm>

#include "matrix/rounds.h"
#include "recipe/storage_layout.h"

namespace schuss {

double matrix_work(const Options& options, const Shape& whole) {
  return detail::matrix_work(options, whole, "a parameter");
}

double detail::matrix_work(const Options& options, const Shape& whole, const std::string& name) {
  const Settings settings(options);
  return settings.matrix ? about_parameter([&] { return settings.matrix->work_of(whole); }, name) : 0;
}

std::vector<std::int64_t> detail::matrix_working_bytes(std::span<const Options> groups,
                                                       std::span<const PlacedMatrix> matrices, int ranks,
                                                       Device device, LinearAlgebra& algebra) {
  const std::vector<Settings> settings(groups.begin(), groups.end());
  std::vector<matrix::RoundMember> members;
  int owners = 0;
  for (const auto& [group, whole, local, owner] : matrices) {
    if (group >= settings.size() || !settings[group].matrix || owner < 0 || owner >= ranks)
      throw Error("A matrix needs a group that has a matrix rule, and an owner among the ranks.");
    members.push_back({settings[group].matrix.get(), local, whole, owner, false, local == whole ? ranks : 1});
    owners = std::max(owners, owner + 1);
  }
  HeapAllocator unused;
  matrix::MatrixContext context(unused);
  context.use(algebra, device, 1);
  const std::vector<matrix::Round> rounds = matrix::rounds_of(members, device, ranks > 1);
  std::vector<std::int64_t> bytes;
  for (int rank = 0; rank < owners; ++rank) {
    for (matrix::RoundMember& member : members) member.owned = member.owner == rank;
    matrix::RoundMemory floats;
    about_parameter([&] {
      for (const matrix::Round& round : rounds) floats.make_room(context, members, round, ranks > 1);
    });
    bytes.push_back(4 * (floats.block + floats.host));
  }
  return bytes;
}

}  // namespace schuss
