// bf16 products of many rows on AVX2, with a column's even and odd chains in neighbouring lanes. Sixteen registers hold
// one chain of the usual tile, which must store its sums twice a block, and a Zen 3 stalls on so many stores in a row.
#pragma once

// From two nearly full tiles on, it pays to widen a slice of weights once for them all.
constexpr Index kFewestInterleavedRows = 2 * kTileRows - 1;

// An even depth and the odd one after it, of an input or of a column.
struct Interleaved {
  float even, odd;
};
struct InterleavedLanes {
  Floats values;
};
INLINE InterleavedLanes weights_at(const Interleaved* columns, int vector) {
  return {read<Floats>(columns + vector * kLanes / 2)};
}
INLINE InterleavedLanes input_at(const Interleaved* x) { return {Floats(_mm256_set1_pd(read<double>(x)))}; }
INLINE Floats multiply_add(InterleavedLanes a, InterleavedLanes b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a.values), "v"(b.values));  // or GCC moves the sums between registers
  return sum;
}

struct InterleavedStrip {
  using Weight = float;
  static constexpr Index x_stride = kSlice<float> / 2, run = x_stride * kLanes;
  const Interleaved *x, *w;  // the weights have a run for every kLanes columns
  float* out;
  Index depth;
  Ahead ahead;
};

template <int Rows, int Panels>
void tile(const InterleavedStrip& s, Index row, Index panel) {
  Fetcher<Panels, 2> fetcher(s.ahead, panel);  // every four depths, in each half of a panel
  for (Index column = panel * kPanel; column < (panel + Panels) * kPanel; column += kLanes) {
    const Interleaved *x = s.x + row * s.x_stride, *w = s.w + column / kLanes * s.run;
    float* out = s.out + row * kStrip + column;
    for (Index block = 0; block < s.depth; block += kBlock) {
      Floats sums[Rows][2] = {};
      const Interleaved* end = x + lesser(kBlock, s.depth - block) / 2;
      _Pragma("GCC unroll 1") for (; x < end; x += 2, w += 2 * kLanes) {
        fetcher.next();
        advance(x, s.x_stride, w, 0, sums);
        advance(x + 1, s.x_stride, w + kLanes, 0, sums);
      }
      out = pinned(out);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Floats even = _mm256_shuffle_ps(sums[r][0], sums[r][1], _MM_SHUFFLE(2, 0, 2, 0));
        const Floats odd = _mm256_shuffle_ps(sums[r][0], sums[r][1], _MM_SHUFFLE(3, 1, 3, 1));
        store(out + r * kStrip, load(out + r * kStrip) + (even + odd));
      }
    }
  }
}

inline void multiply_bf16_interleaved(const Matmul& m) {
  const auto x = widened_bf16_rows(m);
  const Stored<uint32_t, 2> weights(m.weights, x.depth);
  each_slice(m, x, nullptr, [&](const float* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    alignas(64) Interleaved wide[kStrip / kLanes * InterleavedStrip::run];
    const uint32_t* stored = weights.at(s);
    for (Index p = 0, pairs = s.depth / 2; p < kStripPanels; ++p, stored += weights.panel_stride)
      for (Index pair = 0; pair < pairs; ++pair) UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          // Unpacking deals the columns out to two vectors, in the order that the tile's shuffles undo.
          const __m256i words = read<__m256i>(stored + pair * kPanel + v * kLanes);
          float* to = &wide[(p * kPanelVectors + v) * InterleavedStrip::run + pair * kLanes].even;
          store(to, Floats(_mm256_unpacklo_epi16(__m256i{}, words)));
          store(to + kLanes, Floats(_mm256_unpackhi_epi16(__m256i{}, words)));
        }
    multiply(InterleavedStrip{reinterpret_cast<const Interleaved*>(inputs), wide, sums, s.depth, weights.ahead(next)},
             0, rows);
  });
}
