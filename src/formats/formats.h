/// Every storage format.
#pragma once

#include "formats/floats.h"
#include "formats/int8.h"
#include "formats/masters.h"

namespace schuss::formats {

/// Positions in `All`. A gradient has one of the first three.
enum Format : u8 {
  kFp32,
  kBf16,
  kFp16,
  kStochasticBf16,
  kSplit16,
  kSplit8,
  kMasterBf16,
  kMasterFp16,
  kSignedInt8,
  kUnsignedInt8,
};

using All = TypeList<Fp32, Bf16, Fp16, StochasticBf16, Split<i16>, Split<i8>, Master<Bf16>, Master<Fp16>,
                     Int8<true>, Int8<false>>;

}  // namespace schuss::formats
