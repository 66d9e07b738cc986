/// What every header shared by the CPU and CUDA back ends starts from. NVRTC has no standard
/// library, so those headers include nothing but each other.
#pragma once

#ifdef __CUDACC_RTC__
#define SCHUSS_INLINE __device__ __forceinline__
#define SCHUSS_UNROLL _Pragma("unroll")
#else
#include <math.h>
// Always inlined, so that no copy built for one instruction set is left for the linker to share.
#define SCHUSS_INLINE [[gnu::always_inline]] inline
#define SCHUSS_UNROLL _Pragma("GCC unroll 32")
#endif

namespace schuss {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

/// Stands for "no limit" in a threshold. It is finite, so that it is a constant to every compiler.
constexpr double kHuge = 1.7976931348623157e308;

/// Marks an optional number that was not given. Every such option is otherwise non-negative.
constexpr double kUnset = -1;

template <class T>
SCHUSS_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SCHUSS_INLINE constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

SCHUSS_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

SCHUSS_INLINE constexpr bool is_finite(double x) { return x >= -kHuge && x <= kHuge; }

SCHUSS_INLINE constexpr int count_bits(u32 mask) {
  int count = 0;
  for (; mask != 0; mask &= mask - 1) ++count;
  return count;
}

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

template <class... Items>
struct TypeList {
  static constexpr int kSize = sizeof...(Items);
  template <class T>
  static constexpr bool kContains = (kIsSame<T, Items> || ...);

  /// Calls `visit(Item{}, position)` for each type.
  template <class Visit>
  SCHUSS_INLINE static constexpr void each([[maybe_unused]] Visit visit) {
    [[maybe_unused]] int position = 0;
    (visit(Items{}, position++), ...);
  }

  /// Calls `visit(Item{})` for the type at `position`.
  template <class Visit>
  SCHUSS_INLINE static void at(int position, Visit visit) {
    (void)((position-- == 0 && (visit(Items{}), true)) || ...);
  }
};

template <int kPosition, class List>
struct Select;
template <class First, class... Rest>
struct Select<0, TypeList<First, Rest...>> {
  using Type = First;
};
template <int kPosition, class First, class... Rest>
struct Select<kPosition, TypeList<First, Rest...>> : Select<kPosition - 1, TypeList<Rest...>> {};

template <int kPosition, class List>
using TypeAt = typename Select<kPosition, List>::Type;

}  // namespace schuss
