// bf16 products on AVX-512's VDPBF16PS, which adds the product of a word's high halves and then that of its low halves.
// So a word of two even depths, or of two odd ones, takes two steps of a chain, and the order of the sum is kept.
#pragma once

// Of four depths, 0 and 2 are in one word and 1 and 3 in the next, with the earlier in the high half.
struct Chained {
  uint32_t word;
};
struct ChainedWords {
  __m512bh values;
};
INLINE ChainedWords weights_at(const Chained* panel, int) { return {read<__m512bh>(panel)}; }
INLINE ChainedWords input_at(const Chained* x) { return {__m512bh(Words{} + x->word)}; }
INLINE Floats multiply_add(ChainedWords a, ChainedWords b, Floats c) { return _mm512_dpbf16_ps(c, a.values, b.values); }

struct ChainedStrip {
  using Weight = Chained;
  static constexpr Index x_stride = kSlice<Bf16> / 2, panel_stride = x_stride * kPanel;
  const Chained *x, *w;
  float* out;
  Index depth;
  Ahead ahead;
};

template <>
constexpr bool fits<Chained>(int rows, int vectors) {
  return fits<float>(rows, 2 * vectors);
}

template <int Rows, int Panels>
void tile(const ChainedStrip& s, Index row, Index panel) {
  const Chained *x = s.x + row * s.x_stride, *w = s.w + panel * s.panel_stride;
  float* out = s.out + row * kStrip + panel * kPanel;
  Fetcher<Panels, 4> fetcher(s.ahead, panel);
  for (Index block = 0; block < s.depth; block += kBlock) {
    Floats even[Rows][Panels] = {}, odd[Rows][Panels] = {};
    _Pragma("GCC unroll 1") for (const Chained* end = x + kBlock / 2; x < end; x += 2, w += 2 * kPanel) {
      fetcher.next();
      advance(x, s.x_stride, w, s.panel_stride, even);
      advance(x + 1, s.x_stride, w + kPanel, s.panel_stride, odd);
    }
    out = pinned(out);
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < Panels; ++v) {
      float* to = out + r * kStrip + v * kLanes;
      store(to, load(to) + (even[r][v] + odd[r][v]));
    }
  }
}

struct ChainOrder {
  uint8_t bytes[4 * kLanes] = {};
  constexpr ChainOrder() {
    constexpr int kDepths[] = {2, 0, 3, 1};
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = 4 * kDepths[i / 4 % 4] + i % 4;
  }
};
constexpr ChainOrder kChainOrder;

// The depth must be whole blocks.
inline void multiply_bf16_chained(const Matmul& m) {
  const auto x = bf16_rows(m, [](Ints bits) { return Ints(look_up(Words(bits), read<Words>(kChainOrder.bytes))); });
  const Stored<uint32_t, 2> weights(m.weights, m.depth);
  each_slice(m, x, nullptr, [&](const Bf16* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    alignas(64) Chained chained[kStripPanels * ChainedStrip::panel_stride];
    const uint32_t* stored = weights.at(s);
    for (Index p = 0, words = s.depth / 2 * kPanel; p < kStripPanels; ++p, stored += weights.panel_stride)
      for (Index at = 0; at < words; at += 2 * kPanel) {
        const Words first = read<Words>(stored + at), second = read<Words>(stored + at + kPanel);
        const Words both[] = {first << 16 | (second & 0xffff), (first & 0xffff0000) | second >> 16};
        memcpy(chained + p * ChainedStrip::panel_stride + at, both, sizeof both);
      }
    multiply(ChainedStrip{reinterpret_cast<const Chained*>(inputs), chained, sums, s.depth, weights.ahead(next)}, 0,
             rows);
  });
}
