/// Takes a matrix rule's moment between its storage format and the fp32 that the linear algebra works on.
#pragma once

#include "decide/tables.h"

namespace schuss {

template <class Codec, class Team>
SCHUSS_INLINE void recode_block(const Recode& r, i64 number, Team& team) {
  const i64 blocks = ceil_div(r.columns, formats::kBlock);
  const i64 column = number % blocks * formats::kBlock;
  const i64 first = number / blocks * r.columns + column;
  const i64 end = first + lesser<i64>(formats::kBlock, r.columns - column);
  auto* words = static_cast<typename Codec::Word*>(r.words);
  if (!r.encodes) {
    const u32 scale = Codec::kBlocked ? r.scales[number] : 0;
    for (i64 i = first + team.rank; i < end; i += team.size)
      r.values[i] = Codec::template decode<float>({u32(words[i])}, scale);
    return;
  }
  const formats::Noise source = formats::Noise::of(r.noise_key);
  const auto noise = [&](i64 i) { return formats::Noise::from_counter(source.counter(u32(i))); };
  const auto half = [&](i64 i) { return formats::StochasticBf16::encode(r.values[i], noise(i)).word; };
  if constexpr (Codec::kBlocked) {
    u32 largest = 0;
    u32 below_smallest = 0xffff;
    for (i64 i = first + team.rank; i < end; i += team.size) {
      largest = greater(largest, Codec::magnitude(half(i)));
      below_smallest = lesser(below_smallest, Codec::magnitude(half(i)) - 1);
    }
    largest = u32(team.max(largest));
    below_smallest = 0xffff - u32(team.max(0xffff - below_smallest));
    const u32 scale = Codec::scale_for(largest, below_smallest);
    if (team.rank == 0) r.scales[number] = scale;
    for (i64 i = first + team.rank; i < end; i += team.size)
      words[i] = Codec::encode(half(i), noise(i), scale);
  } else {
    for (i64 i = first + team.rank; i < end; i += team.size) words[i] = half(i);
  }
}

/// One team per block of a row.
template <class Team>
SCHUSS_INLINE void recode(const Launch& l, i64 number, Team& team) {
  if (l.recode.scales == nullptr) return recode_block<formats::StochasticBf16>(l.recode, number, team);
  l.recode.has_sign ? recode_block<formats::Int8<true>>(l.recode, number, team)
                    : recode_block<formats::Int8<false>>(l.recode, number, team);
}

}  // namespace schuss
