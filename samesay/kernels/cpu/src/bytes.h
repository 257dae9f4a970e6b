// Quantised products for many rows. Each slice of weights is first unpacked to signed bytes, four depths to a word,
// which is what every dot-product instruction takes. A group's sum is an exact integer, so no bit changes.
#pragma once

// 16-bit inputs as bytes: x = 256 * high + low + 128.
struct Split {
  int8_t high[kSlice<int16_t>], low[kSlice<int16_t>];
};
template <>
constexpr Index kSlice<Split> = kSlice<int16_t>;
template <>
constexpr Index kSliceRow<Split> = 1;

template <class X>
constexpr bool kIsSplit = sizeof(X) == sizeof(Split);

struct Quad {
  uint32_t word;
};
struct SignedBytes {
  Words values;
};
INLINE SignedBytes weights_at(const Quad* panel, int vector) { return {read<Words>(panel + vector * kLanes)}; }
INLINE Ints multiply_add(Words inputs, SignedBytes weights, Ints sum) {
  return multiply_add(weights.values, inputs, sum);
}

// A slice of such weights. A sum begins at its `start`, which cancels what was added to the inputs.
template <class X, Index Group>
struct Unpacked {
  static constexpr Index kPanelStride = kSlice<X> / 4 * kPanel;
  alignas(64) Quad quads[kStripPanels * kPanelStride];
  alignas(64) float scales[kSlice<X> / Group][kStrip];
  alignas(64) int32_t starts[kSlice<X> / Group][kStrip];

  INLINE void set(Index panel, Index depth, int vector, Words weights) {
    memcpy(quads + panel * kPanelStride + depth / 4 * kPanel + vector * kLanes, &weights, sizeof weights);
  }
  INLINE void close(Index panel, Index group, int vector, Floats scale, Ints start) {
    store(scales[group] + panel * kPanel + vector * kLanes, scale);
    memcpy(starts[group] + panel * kPanel + vector * kLanes, &start, sizeof start);
  }
};

template <class X, Index Group>
struct ByteStrip {
  using Weight = Quad;
  static constexpr Index x_stride = kSliceRow<X>, out_stride = kStrip;
  const X* x;
  const Unpacked<X, Group>* w;
  float* out;
  Index depth;
  Ahead ahead;
};

// What a group's sums are multiplied by, in a row of inputs.
template <class X>
INLINE Floats scaled(Floats scales, const X* row, Index group) {
  if constexpr (!kIsSplit<X>) scales *= row[group].scale;
  return scales;
}

#if defined(SAMESAY_amx)
template <class X, Index Group>
void multiply_unpacked(ByteStrip<X, Group> s, Index rows, const Slice& slice, const Slice& next);
#else

template <>
constexpr bool fits<Quad>(int rows, int vectors) {
  return fits<int16_t>(rows, vectors);
}

template <int Rows, int Panels, class X, Index Group>
void tile(const ByteStrip<X, Group>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  constexpr Index kPanelStride = Unpacked<X, Group>::kPanelStride,
                  kRowBytes = ByteStrip<X, Group>::x_stride * sizeof(X);
  const X* x = s.x + row * s.x_stride;
  const Quad* quads = s.w->quads + panel * kPanelStride;
  const float* scales = s.w->scales[0] + panel * kPanel;
  const int32_t* starts = s.w->starts[0] + panel * kPanel;
  float* out = s.out + row * kStrip + panel * kPanel;
  Fetcher<Panels, 8> fetcher(s.ahead, panel);
  for (Index group = 0, groups = s.depth / Group; group < groups; ++group, scales += kStrip, starts += kStrip) {
    Ints sums[Rows][kVectors] = {};
    const auto pass = [&](const int8_t* inputs, bool fetches) __attribute__((always_inline)) {
      const Quad* w = quads + group * Group / 4 * kPanel;
      _Pragma("GCC unroll 1") for (const int8_t* end = inputs + Group; inputs < end; inputs += 8, w += 2 * kPanel) {
        if (fetches) fetcher.next();
        advance(inputs, kRowBytes, w, kPanelStride, sums);
        advance(inputs + 4, kRowBytes, w + kPanel, kPanelStride, sums);
      }
    };
    if constexpr (kIsSplit<X>) pass(x->high + group * Group, false);
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
        sums[r][v] * 256 + read<Ints>(starts + v * kLanes);
    if constexpr (kIsSplit<X>)
      pass(x->low + group * Group, true);
    else
      pass(x[group].values, true);
    out = pinned(out);
    const X* own = pinned(kIsSplit<X> ? x : x + group);
    Floats scale[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) scale[v] = load(scales + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      Floats both[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) both[v] = scaled(scale[v], own + r * s.x_stride, 0);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* to = out + r * kStrip + v * kLanes;
        store(to, multiply_add(to_floats(settle(sums[r][v])), both[v], load(to)));
      }
    }
  }
}

template <class X, Index Group>
INLINE void multiply_unpacked(const ByteStrip<X, Group>& s, Index rows, const Slice&, const Slice&) {
  multiply(s, 0, rows);
}
#endif

// int8 and q8_0, where two products of bytes are quicker than one of 16 bits.
template <class Scale, Index Group>
void multiply_split(const Matmul& m) {
  typedef uint16_t BytePairs __attribute__((vector_size(2 * kLanes)));
  const auto x = rounded_rows<Split>(m, Group, 1, [](const int16_t* whole, Split* to) {
    for (Index k = 0; k < kSlice<Split>; ++k) to->high[k] = whole[k] >> 8, to->low[k] = (whole[k] & 255) - 128;
  });
  const Stored<int8_t, 1> weights(m.weights, x.depth);
  const Stored<Scale, Group> scales(m.scales, x.depth);
  each_slice(m, x, x.scales, [&](const Split* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    scales.fetch(next);
    Unpacked<Split, Group> unpacked;
    for (Index p = 0; p < kStripPanels; ++p)
      for (Index group = 0; group * Group < s.depth; ++group) UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          const int8_t* panel = weights.at(s) + p * weights.panel_stride + 2 * v * kLanes;
          const auto pairs = [=](Index k) {
            return __builtin_convertvector(read<BytePairs>(panel + k * kPanel), Words);
          };
          Ints total = {};
          for (Index k = group * Group; k < (group + 1) * Group; k += 4) {
            const Words four = pairs(k) | pairs(k + 2) << 16;
            unpacked.set(p, k, v, four), total = multiply_add(four, Words{} + 0x01010101, total);
          }
          const Floats scale = weights_at(scales.at(s) + p * scales.panel_stride + group * kPanel, v);
          unpacked.close(p, group, v, scale, total * 128);
        }
    multiply_unpacked(ByteStrip<Split, Group>{inputs, &unpacked, sums, s.depth, weights.ahead(next)}, rows, s, next);
  });
}

INLINE Words bytes_less(Words a, Words b) {
  typedef uint8_t Lanes __attribute__((vector_size(4 * kLanes)));
  return Words(Lanes(a) - Lanes(b));
}

// int4, whose Code is Codes, and MXFP4, whose Code is Fp4 and whose levels are doubled.
template <template <int> class Code, class Scale>
void multiply_nibbles(const Matmul& m) {
  constexpr bool kIsFp4 = sizeof(Scale) == 1;
  const auto x = rounded_blocks(m, [](Rounded& block, Words) {
    for (int8_t& value : block.values) value ^= kInputBias;
    if constexpr (kIsFp4) block.scale *= 0.5f;
  });
  const Stored<Code<0>, 8> weights(m.weights, x.depth);
  const Stored<Scale> scales(m.scales, x.depth, m.group);
  const Stored<int8_t> zeros(m.offsets, x.depth, m.group);
  each_slice(m, x, nullptr, [&](const Rounded* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    scales.fetch(next);
    if constexpr (!kIsFp4) zeros.fetch(next);
    Unpacked<Rounded, kBlock> unpacked;
    for (Index first = 0; first < s.depth; first += kBlock) {
      const Slice block{s.column, s.first + first, kBlock};
      const Code<0>* words = weights.at(block);
      const Index group = scales.at(block) - scales.values;
      for (Index p = 0; p < kStripPanels; ++p) UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          const Index at = group + p * scales.panel_stride + v * kLanes;
          Words zero = Words{} + kFp4Zero * 0x01010101;
          if constexpr (!kIsFp4) zero = Words(__builtin_convertvector(load(zeros.values + at), Ints)) * 0x01010101;
          Ints start = {};
          const auto set = [&](Index k, Words codes) __attribute__((always_inline)) {
            unpacked.set(p, first + k, v, bytes_less(codes, zero));
            if constexpr (kInputBias != 0)
              start = multiply_add(bytes_less(zero, codes), Words{} + kInputBias * 0x01010101u, start);
          };
          UNROLLED for (Index k = 0; k < kBlock; k += 8) {
            const Code<0>* w = words + p * weights.panel_stride + k / 8 * kPanel;
            set(k, weights_at(w, v)), set(k + 4, weights_at(reinterpret_cast<const Code<1>*>(w), v));
          }
          unpacked.close(p, first / kBlock, v, load(scales.values + at), start);
        }
    }
    multiply_unpacked(ByteStrip<Rounded, kBlock>{inputs, &unpacked, sums, s.depth, weights.ahead(next)}, rows, s, next);
  });
}
