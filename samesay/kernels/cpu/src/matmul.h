// x @ weights, for each format of weights.
#pragma once

// From this many rows on, it pays to widen a slice of weights once for them all.
constexpr Index kManyRows = 3 * kTileRows + 1;

// An adapter's first matrix has few columns. The panels that only pad them to a strip are not read.
inline bool is_narrow(const Matmul& m) { return m.columns <= kStrip - kPanel; }

template <class Product>
void multiply_narrow(Product s, Index rows, Index columns) {
  for (Index done = 0; done < columns; done += kPanel, s.w += s.panel_stride, s.out += kPanel) {
    multiply<1>(s, 0, rows);
    s.ahead.first = static_cast<const char*>(s.ahead.first) + s.ahead.panel_stride;
  }
}

template <class W>
void multiply_floats(const Matmul& m) {
  constexpr Index kDepth = kSlice<float>;
  const Inputs<float> x(m.rows, m.depth);
  each_row(m.rows, m.depth, [&](Index r) {
    for (Index at = 0; at < m.depth; at += kDepth)
      memcpy(x.at(r, at), m.x + r * m.depth + at, bytes<float>(lesser(kDepth, m.depth - at)));
  });
  const Stored<W, 1> weights(m.weights, m.depth);
  each_slice(m, x, nullptr, [&](const float* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    const W* w = weights.at(s);
    const Ahead ahead = weights.ahead(next);
    const Strip<W> stored{inputs, kDepth, w, kPanel, weights.panel_stride, sums, kStrip, s.depth, ahead};
    if (is_narrow(m)) return multiply_narrow(stored, rows, m.columns);
    if (sizeof(W) == sizeof(float) || rows < kManyRows) return multiply(stored, 0, rows);
    alignas(64) float wide[kDepth * kStrip];
    for (Index p = 0; p < kStripPanels; ++p)
      widen_run(w + p * weights.panel_stride, s.depth * kPanel, wide + p * kDepth * kPanel);
    multiply(Strip<float>{inputs, kDepth, wide, kPanel, kDepth * kPanel, sums, kStrip, s.depth, ahead}, 0, rows);
  });
}

INLINE Floats rounded_to_bf16(Floats x) {
  const Words bits = Words(x);
  return x == x ? Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : x;
}

// For the instructions that multiply bf16 itself. ordered(bits) may move the values within a vector.
template <class Order>
Inputs<Bf16> bf16_rows(const Matmul& m, const Order& ordered) {
  const Inputs<Bf16> x(m.rows, m.depth);
  each_row(m.rows, m.depth, [&](Index r) {
    for (Index at = 0; at < m.depth; at += kLanes) {
      const Floats value = rounded_to_bf16(load(m.x + r * m.depth + at));
      const Ints bits = ordered(value == value ? Ints(value) >> 16 : Ints{} + 0x7fc0);
      const Shorts rounded = __builtin_convertvector(bits, Shorts);
      memcpy(x.at(r, at) + at % kSlice<Bf16>, &rounded, sizeof rounded);
    }
  });
  return x;
}

// What the tiles compute, with every product fused.
RARE void multiply_fused(const HalvedStrip<Halves>& s, Index rows) {
  for (Index at = 0; at < rows * kStrip; at += kLanes)
    for (Index block = 0; block < s.depth; block += kBlock) {
      const float* x = s.x + at / kStrip * s.x_stride;
      Floats even = {}, odd = {};
      for (Index k = block; k < lesser(block + kBlock, s.depth); k += 2) {
        const Halves<0>* w = s.w + at % kStrip / kPanel * s.panel_stride + k / 2 * kPanel + at % kPanel;
        even = multiply_add(splat(x[k]), weights_at(w, 0).values, even);
        odd = multiply_add(splat(x[k + 1]), weights_at(reinterpret_cast<const Halves<1>*>(w), 0).values, odd);
      }
      store(s.out + at, load(s.out + at) + (even + odd));
    }
}

INLINE void multiply_halved(const HalvedStrip<Halves>& s, Index rows) {
  constexpr Index kDepth = kSlice<float>;
  if (rows < kManyRows) return multiply(s, 0, rows);
  alignas(64) Widened<0> wide[kDepth * kStrip];
  for (Index p = 0; p < kStripPanels; ++p)
    for (Index pair = 0; pair < s.depth / 2; ++pair) UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        const Halves<0>* from = s.w + p * s.panel_stride + pair * kPanel;
        float* to = &wide[(p * kDepth + 2 * pair) * kPanel + v * kLanes].value;
        store(to, weights_at(from, v).values);
        store(to + kPanel, weights_at(reinterpret_cast<const Halves<1>*>(from), v).values);
      }
  multiply(HalvedStrip<Widened>{s.x, wide, kDepth * kPanel, s.out, s.depth, s.ahead}, 0, rows);
}

inline Inputs<float> widened_bf16_rows(const Matmul& m) {
  const Inputs<float> x(m.rows, round_up(m.depth, kQuad));
  each_row(m.rows, x.depth, [&](Index r) {
    for (Index at = 0; at < x.depth; at += kLanes)
      store(x.at(r, at) + at % kSlice<float>, rounded_to_bf16(load_up_to(m.x + r * m.depth + at, m.depth - at)));
  });
  return x;
}

inline void multiply_bf16(const Matmul& m) {
  const auto x = widened_bf16_rows(m);
  const Stored<Halves<0>, 2> weights(m.weights, x.depth);
  each_slice(m, x, nullptr, [&](const float* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    const HalvedStrip<Halves> strip{inputs, weights.at(s), weights.panel_stride, sums, s.depth, weights.ahead(next)};
    float before[kFusesQuickly ? 1 : kBand * kStrip];
    if constexpr (!kFusesQuickly) memcpy(before, sums, bytes<float>(rows * kStrip));
    is_narrow(m) ? multiply_narrow(strip, rows, m.columns) : multiply_halved(strip, rows);
    if constexpr (!kFusesQuickly) {
      // The processor's flags say whether a product may have left float32's range. Stale flags only cost time.
      asm volatile("" : : "r"(sums) : "memory");
      if (!fetestexcept(FE_UNDERFLOW | FE_OVERFLOW)) return;
      memcpy(sums, before, bytes<float>(rows * kStrip));
      multiply_fused(strip, rows);
      feclearexcept(FE_UNDERFLOW | FE_OVERFLOW);
    }
  });
}

// What rounds some inputs to integers within a limit. Its scale is NaN if any of them is not finite.
struct Rounder {
  float scale, inverse;

  INLINE Rounder(const float* x, Index count, float limit) {
    const float peak = peak_magnitude(x, count), step = greater(peak / limit, 0x1p-126f);
    scale = __builtin_isfinite(peak) ? step : __builtin_nanf(""), inverse = 1 / step;
  }

  // Pads them with zeros, and returns the lanes of their sum.
  template <class Vector, class T>
  INLINE Words round(const float* x, Index count, T* to, Index padded) const {
    Words sum = {};
    for (Index i = 0; i < padded; i += kLanes) {
      const Words bits = Words(load_up_to(x + i, count - i) * inverse + kRounder);
      // By way of Shorts, since GCC narrows to a quarter one lane at a time.
      const Vector rounded = __builtin_convertvector(__builtin_convertvector(Ints(bits), Shorts), Vector);
      memcpy(to + i, &rounded, sizeof rounded);
      sum += bits - bits_as<uint32_t>(kRounder);
    }
    return sum;
  }
};

// Sixteen bits and a scale for each row. That holds a language model's outliers where eight bits do not.
// keep(values, to) stores a slice of them. The weights are parts of `unit`.
template <class X, class Keep>
Inputs<X> rounded_rows(const Matmul& m, Index group, float unit, const Keep& keep) {
  const Inputs<X> x(m.rows, round_up(m.depth, group));
  each_row(m.rows, x.depth, [&](Index r) {
    const float* row = m.x + r * m.depth;
    const Rounder rounder(row, m.depth, 32767);
    x.scales[r] = rounder.scale / unit;
    for (Index at = 0; at < x.depth; at += kSlice<X>) {
      int16_t values[kSlice<X>];
      rounder.round<Shorts>(row + at, m.depth - at, values, kSlice<X>);
      keep(values, x.at(r, at));
    }
  });
  return x;
}

// For bytes and NF4. widen(panel, depth, to) writes weights in sixteen bits too, in the order that bytes have.
template <class W, class Scale, Index Group, class Widen>
void multiply_wide(const Matmul& m, float unit, const Widen& widen) {
  constexpr Index kDepth = kSlice<int16_t>;
  constexpr bool kIsInt8 = sizeof(W) == 1;
  const auto x = rounded_rows<int16_t>(
      m, Group, unit, [](const int16_t* values, int16_t* to) { memcpy(to, values, bytes<int16_t>(kDepth)); });
  const Stored<W, kIsInt8 ? 1 : 8> weights(m.weights, x.depth);
  const Stored<Scale, Group> scales(m.scales, x.depth);
  each_slice(m, x, x.scales, [&](const int16_t* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    scales.fetch(next);
    const W* w = weights.at(s);
    const Ahead ahead = weights.ahead(next);
    if constexpr (kIsInt8)
      if (rows < kManyRows)
        return multiply(ScaledStrip<W, Scale, Group>{inputs, w, weights.panel_stride, sums, s.depth, ahead,
                                                     scales.at(s), scales.panel_stride},
                        0, rows);
    alignas(64) int16_t wide[kDepth * kStrip];
    for (Index p = 0; p < kStripPanels; ++p) widen(w + p * weights.panel_stride, s.depth, wide + p * kDepth * kPanel);
    multiply(ScaledStrip<int16_t, Scale, Group>{inputs, wide, kDepth * kPanel, sums, s.depth, ahead, scales.at(s),
                                                scales.panel_stride},
             0, rows);
  });
}

template <class Scale, Index Group>
void multiply_bytes(const Matmul& m) {
  multiply_wide<int8_t, Scale, Group>(m, 1, [](const int8_t* panel, Index depth, int16_t* to) {
    for (Index i = 0; i < depth * kPanel; ++i) to[i] = panel[i];
  });
}

// Eight bits and a scale for each block of inputs. Their error is small beside that of the weights.
// finish(block, lanes of its sum) adds what the format needs.
template <class Finish>
Inputs<Rounded> rounded_blocks(const Matmul& m, const Finish& finish) {
  const Inputs<Rounded> x(m.rows, round_up(m.depth, m.group));
  each_row(m.rows, x.depth, [&](Index r) {
    for (Index at = 0; at < x.depth; at += kBlock) {
      Rounded& block = x.at(r, at)[at % kSlice<Rounded> / kBlock];
      const float* from = m.x + r * m.depth + at;
      const Rounder rounder(from, lesser(kBlock, m.depth - at), 127);
      block.scale = rounder.scale;
      finish(block, rounder.round<Chars>(from, m.depth - at, block.values, kBlock));
    }
  });
  return x;
}

template <class Offset>
void multiply_codes(const Matmul& m) {
  const auto x =
      rounded_blocks(m, [](Rounded& block, Words sum) { block.minus_sum = int32_t(-sum_of_lanes<uint32_t>(sum)); });
  const Stored<Codes<0>, 8> weights(m.weights, x.depth);
  const Stored<F16> scales(m.scales, x.depth, m.group);
  const Stored<Offset> offsets(m.offsets, x.depth, m.group);
  each_slice(m, x, nullptr, [&](const Rounded* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    scales.fetch(next), offsets.fetch(next);
    multiply(OffsetStrip<Offset>{inputs, weights.at(s), weights.panel_stride, sums, s.depth, weights.ahead(next),
                                 scales.at(s), offsets.at(s), scales.panel_stride, m.group,
                                 uint32_t(s.first) % scales.group},
             0, rows);
  });
}

inline void multiply_mxfp4(const Matmul& m) {
  const auto x = rounded_blocks(m, [](Rounded& block, Words) {
    int8_t negated[kBlock];
    for (Index k = 0; k < kBlock; ++k) negated[k] = -block.values[k];
    Ints start = {};
    UNROLLED for (Index k = 0; k < kBlock; k += 4) start =
        multiply_add(input_at(negated + k), Words{} + kFp4Zero * 0x01010101, start);
    block.start = start[0], block.scale *= 0.5f;  // since the table doubles the levels
  });
  const Stored<Fp4<0>, 8> weights(m.weights, x.depth);
  const Stored<E8M0, kBlock> scales(m.scales, x.depth);
  each_slice(m, x, nullptr, [&](const Rounded* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    scales.fetch(next);
    multiply(Fp4Strip{inputs, weights.at(s), weights.panel_stride, sums, s.depth, weights.ahead(next), scales.at(s),
                      scales.panel_stride},
             0, rows);
  });
}

// NF4's levels in 1023rds: the finest for which a group's sum fits 32 bits.
constexpr float kNf4Unit = 1023;
constexpr int16_t kNf4Levels[] = {-1023, -712, -537, -404, -291, -189, -93, 0, 81, 165, 252, 346, 451, 576, 740, 1023};

struct Nf4Tables {
  uint8_t low[4 * kLanes] = {}, high[4 * kLanes] = {}, pairs_first[4 * kLanes] = {};
  constexpr Nf4Tables() {
    for (int i = 0; i < 4 * kLanes; ++i) {
      low[i] = kNf4Levels[i % 16] & 0xff, high[i] = kNf4Levels[i % 16] >> 8 & 0xff;
      pairs_first[i] = i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2;  // bytes 0 and 1 of four words, then 2 and 3
    }
  }
};

inline void look_up_nf4(const uint32_t* words, Index depth, int16_t* to) {
  static constexpr Nf4Tables kTables;
  const Words low = read<Words>(kTables.low), high = read<Words>(kTables.high),
              order = read<Words>(kTables.pairs_first);
  for (Index step = 0; step < depth / 8; ++step, words += kPanel, to += 8 * kPanel)
    UNROLLED for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Words both = look_up(read<Words>(words + lane), order);
      UNROLLED for (int half = 0; half < 2; ++half) {
        const Words codes = both >> 4 * half & 0x0f0f0f0f, a = look_up(low, codes), b = look_up(high, codes);
        const Words first = zip_low(a, b), second = zip_high(a, b);
        memcpy(to + 4 * half * kPanel + 2 * lane, &first, sizeof first);
        memcpy(to + (4 * half + 2) * kPanel + 2 * lane, &second, sizeof second);
      }
    }
}
