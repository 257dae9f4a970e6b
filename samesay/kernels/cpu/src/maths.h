// The functions that a maths library or XLA would otherwise supply, each in their own way.
// Those in doubles use only sums, products and quotients, none of them fused.
#pragma once

// The natural logarithm of a normal number above zero.
inline double log_of(double x) {
  constexpr uint64_t kHalfRoot2 = 0x3fe6a09e667f3bcd;
  const int64_t twos = int64_t(bits_as<uint64_t>(x) - kHalfRoot2) >> 52;
  const double rest = bits_as<double>(bits_as<uint64_t>(x) - (uint64_t(twos) << 52));
  const double s = (rest - 1) / (rest + 1);
  double series = 0;
  UNROLLED for (int n = 21; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return twos * 0x1.62e42fefa39efp-1 + 2 * s * series;
}

// The sine of x plus so many quarter turns.
INLINE float sine(double x, uint64_t quarters) {
  const double shifted = x * 0x1.45f306dc9c883p-1 + kWideRounder, turns = shifted - kWideRounder;
  // A quarter turn in three parts; the first two are short enough for their products to be exact.
  const double rest = x - turns * 0x1.921fbp0 - turns * 0x1.5110bp-22 - turns * 0x1.18469898cc517p-44;
  quarters += bits_as<uint64_t>(shifted);
  double sin = 1, cos = 1;
  UNROLLED for (int n = 16; n > 0; n -= 2) {
    sin = 1 - rest * rest * (1.0 / (n * (n + 1))) * sin;
    cos = 1 - rest * rest * (1.0 / (n * (n - 1))) * cos;
  }
  const double value = quarters & 1 ? cos : rest * sin;
  return quarters & 2 ? -value : value;
}

inline void maths(const Maths& m) {
  each_row(m.rows, m.width, [&](Index r) {
    const float* x = m.x + r * m.width;
    float* out = m.out + r * m.width;
    const auto each = [&](const auto& function) {
      for (Index i = 0; i < m.width; i += kLanes)
        store_up_to(out + i, m.width - i, function(load_up_to(x + i, m.width - i)));
    };
    switch (m.function) {
      case Function::multiply: return each([y = m.y[r]](Floats x) { return x * y; });
      case Function::divide: return each([y = m.y[r]](Floats x) { return x / y; });
      case Function::exp: return each([](Floats x) { return exp_of_negative(x); });
      case Function::cos:
      case Function::sin:
        for (Index i = 0; i < m.width; ++i) out[i] = sine(x[i], m.function == Function::cos);
    }
  });
}
