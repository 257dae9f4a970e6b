// Elementwise maths and fixed-order reductions over one row.
#pragma once

// Kept apart, or the compiler would send whole vectors through memory too.
RARE Floats load_part(const float* from, Index count, float fill) {
  Floats x = splat(fill);
  if (count > 0) memcpy(&x, from, count * sizeof(float));
  return x;
}
RARE void store_part(float* to, Index count, Floats x) { memcpy(to, &x, count * sizeof(float)); }

// The end of a row goes through the same vector arithmetic as the rest, padded with `fill`.
INLINE Floats load_up_to(const float* from, Index count, float fill = 0) {
  return count >= kLanes ? load(from) : load_part(from, count, fill);
}
INLINE void store_up_to(float* to, Index count, Floats x) { count >= kLanes ? store(to, x) : store_part(to, count, x); }

template <class T>
INLINE void widen_run(const T* from, Index count, float* to) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = widen(from[i]);
}

INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// Adding this leaves a small number's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr double kWideRounder = 0x1.8p52;

// e^x for x <= 0, to about one unit in the last place. Exactly 1 at 0, and 0 below -87.
INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  // ln 2 in two parts; the first is short enough for its product to be exact.
  const Floats rest = multiply_add(twos, splat(-0x1.7f7d1cp-20f), multiply_add(twos, splat(-0x1.62e4p-1f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 5040);
  UNROLLED for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// cap * tanh(x / cap).
INLINE Floats soft_cap(Floats x, float cap) {
  const Floats decay = exp_of_negative(magnitude(x) * (-2 / cap)), size = (1.f - decay) / (1.f + decay) * cap;
  return x < 0.f ? -size : size;
}

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};

// Joins each value in the lower half with its like in the upper half, until one is left.
template <class T, class Values, class Join>
INLINE T fold(const Values& x, const Join& join) {
  if constexpr (sizeof x == 2 * sizeof(T)) {
    return join(T(x[0]), T(x[1]));
  } else {
    typename VectorOf<T, sizeof x / 2>::Type halves[2];
    memcpy(halves, &x, sizeof x);
    return fold<T>(join(halves[0], halves[1]), join);
  }
}

template <class T, class Values>
INLINE T sum_of_lanes(const Values& x) {
  return fold<T>(x, [](auto a, auto b) { return a + b; });
}

template <class T, class Values>
INLINE T greatest_lane(const Values& x) {
  return fold<T>(x, [](auto a, auto b) { return greater(a, b); });
}

struct PartialSums {
  Floats parts[kPanelVectors] = {};

  // Adds term(0), term(kLanes), ... up to `count` rounded up to kPanel.
  template <class Term>
  INLINE void add(Index count, const Term& term) {
    for (Index i = 0; i < count; i += kPanel)
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) parts[v] += term(i + v * kLanes);
  }

  INLINE float total() const {
    Floats joined[kPanelVectors];
    memcpy(joined, parts, sizeof joined);
    UNROLLED for (int half = kPanelVectors / 2; half; half /= 2) UNROLLED for (int v = 0; v < half; ++v) joined[v] +=
        joined[v + half];
    return sum_of_lanes<float>(joined[0]);
  }
};

template <class Term>
INLINE float sum_of(Index count, const Term& term) {
  PartialSums sums;
  sums.add(count, term);
  return sums.total();
}

// Passes over NaN.
INLINE float greatest(const float* x, Index count) {
  Floats best = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) best = greater(best, load_up_to(x + i, count - i, -kInfinity));
  return greatest_lane<float>(best);
}

// Compared as integers, so that it is finite only if every value is.
INLINE float peak_magnitude(const float* x, Index count) {
  Ints best = {};
  for (Index i = 0; i < count; i += kLanes) best = greater(best, Ints(magnitude(load_up_to(x + i, count - i))));
  return bits_as<float>(greatest_lane<int32_t>(best));
}

// Calls row(0..rows-1), on several threads if there is enough work to repay them.
template <class Row>
void each_row(Index rows, Index width, const Row& row) {
  const Index together = pieces(8192, width);
  parallel(pieces(rows, together), [&](Index task) {
    for (Index r = task * together; r < lesser(rows, (task + 1) * together); ++r) row(r);
  });
}
