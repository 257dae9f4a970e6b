// The register tiles under every matrix product, attention's too.
//
// Each output is one chain of multiply-adds in order of depth. Rows and columns are tiled as the
// registers allow, which changes no bit.
#pragma once

// A product `out += x @ w` over kStrip columns. Strides count elements.
template <class X, class W>
struct Strip {
  const X* x;
  Index x_stride;
  const W* w;
  Index depth_stride, panel_stride;
  float* out;
  Index out_stride;
  Index depth;
  const void* scales = nullptr;  // the rest is for quantised weights
  Index scale_stride = 0;
  const uint8_t* zeros = nullptr;
  Index group = kGroup;
  const W* next = nullptr;  // what to fetch meanwhile, laid out as `w` but for its stride, if not what follows `w`
  Index next_stride = 0;
};

template <class W>
INLINE Floats weights_at(const W* panel, int vector) {
  return load(panel + vector * kLanes);
}
INLINE Pairs weights_at(const int8_t* panel, int vector) { return load_pairs(panel + 2 * vector * kLanes); }
INLINE Pairs weights_at(const int16_t* panel, int vector) { return load_pairs(panel + 2 * vector * kLanes); }
INLINE Floats input_at(const float* x) { return splat(*x); }
INLINE Pairs input_at(const int16_t* x) { return splat_pair(x); }

// A word holds eight depths of one column: the first four in the low halves of its bytes.
template <int Half>
struct Codes {
  uint32_t word;
};
template <int Half>
INLINE Words weights_at(const Codes<Half>* panel, int vector) {
  return read<Words>(panel + vector * kLanes) >> 4 * Half & 0x0f0f0f0f;
}
INLINE Words input_at(const int8_t* x) { return Words{} + read<uint32_t>(x); }

// What int4 weights multiply: kBlock inputs, rounded to 8 bits.
struct Rounded {
  int8_t values[kBlock];
  float scale, minus_sum;
};

// One step in depth. The shorter side of the tile stays in registers while the other streams by.
template <int Rows, int Vectors, class X, class W, class Sum>
INLINE void advance(const X* x, Index x_stride, const W* w, Index panel_stride, Sum (&sums)[Rows][Vectors]) {
  const auto add = [&](int r, int v) __attribute__((always_inline)) {
    const auto weights = weights_at(w + v / kPanelVectors * panel_stride, v % kPanelVectors);
    sums[r][v] = multiply_add(input_at(x + r * x_stride), weights, sums[r][v]);
  };
  if constexpr (Rows < Vectors) {
    UNROLLED for (int v = 0; v < Vectors; ++v) UNROLLED for (int r = 0; r < Rows; ++r) add(r, v);
  } else {
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < Vectors; ++v) add(r, v);
  }
}

template <int Panels, class W>
constexpr Index kAhead = (Panels == 1 ? 2048 : 1024) / sizeof(W);

template <int Panels, class W>
INLINE void prefetch(const W* w, Index panel_stride, Index ahead = kAhead<Panels, W>) {
  UNROLLED for (int p = 0; p < Panels; ++p) __builtin_prefetch(w + p * panel_stride + ahead);
}

template <int Rows, int Panels, class W>
void tile(const Strip<float, W>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const float* x = s.x + row * s.x_stride;
  const W* w = s.w + panel * s.panel_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  Floats sums[Rows][kVectors];
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
      load(out + r * s.out_stride + v * kLanes);
  const Index next_stride = s.next ? s.next_stride : s.panel_stride;
  const Index ahead = s.next ? s.next + panel * next_stride - w : kAhead<Panels, W>;
  for (Index k = 0; k < s.depth; ++k, w += s.depth_stride) {
    prefetch<Panels>(w, next_stride, ahead);
    advance(x + k, s.x_stride, w, s.panel_stride, sums);
  }
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v)
      store(out + r * s.out_stride + v * kLanes, sums[r][v]);
}

// int8, and NF4 once looked up: a group's sum is an exact integer. Groups are scaled and added in order.
template <int Rows, int Panels, class W>
void tile(const Strip<int16_t, W>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const Index scale_stride = s.scale_stride;
  const int16_t* x = s.x + row * s.x_stride;
  const W* w = s.w + panel * s.panel_stride;
  const Bf16* scales = static_cast<const Bf16*>(s.scales) + panel * scale_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  for (Index group = 0; group < s.depth; group += kGroup, scales += kPanel) {
    Ints sums[Rows][kVectors] = {};
    UNROLLED for (int p = 0; p < Panels; ++p) __builtin_prefetch(scales + p * scale_stride + 2 * kPanel);
    _Pragma("GCC unroll 1") for (Index k = group; k < group + kGroup; k += 4, w += 4 * kPanel) {
      prefetch<Panels>(w, s.panel_stride);
      advance(x + k, s.x_stride, w, s.panel_stride, sums);
      advance(x + k + 2, s.x_stride, w + 2 * kPanel, s.panel_stride, sums);
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats scale = weights_at(scales + v / kPanelVectors * scale_stride, v % kPanelVectors);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        float* to = out + r * s.out_stride + v * kLanes;
        store(to, multiply_add(to_floats(sums[r][v]), scale, load(to)));
      }
    }
  }
}

// int4: likewise for each block, less the zero point times the sum of the inputs.
template <int Rows, int Panels>
void tile(const Strip<Rounded, Codes<0>>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const Index x_bytes = s.x_stride * sizeof(Rounded);
  const Rounded* x = s.x + row * s.x_stride;
  const Codes<0>* w = s.w + panel * s.panel_stride;
  const F16* scales = static_cast<const F16*>(s.scales) + panel * s.scale_stride;
  const int8_t* zeros = reinterpret_cast<const int8_t*>(s.zeros) + panel * s.scale_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  for (Index group = 0; group < s.depth; group += s.group, scales += kPanel, zeros += kPanel)
    for (Index block = 0; block < s.group; block += kBlock, ++x) {
      Ints sums[Rows][kVectors] = {};
      UNROLLED for (int p = 0; p < Panels; ++p) {
        __builtin_prefetch(scales + p * s.scale_stride + 16 * kPanel);
        __builtin_prefetch(zeros + p * s.scale_stride + 16 * kPanel);
      }
      _Pragma("GCC unroll 1") for (Index k = 0; k < kBlock; k += 8, w += kPanel) {
        prefetch<Panels>(w, s.panel_stride);
        advance(x->values + k, x_bytes, w, s.panel_stride, sums);
        advance(x->values + k + 4, x_bytes, reinterpret_cast<const Codes<1>*>(w), s.panel_stride, sums);
      }
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Index at = v / kPanelVectors * s.scale_stride + v % kPanelVectors * kLanes;
        const Floats scale = load(scales + at), zero = load(zeros + at);
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const Rounded& input = x[r * s.x_stride];
          const Floats sum = multiply_add(zero, splat(input.minus_sum), to_floats(settle(sums[r][v])));
          float* to = out + r * s.out_stride + v * kLanes;
          store(to, multiply_add(sum, scale * input.scale, load(to)));
        }
      }
    }
}

// Whether a tile's sums, shorter side and temporaries all stay in registers.
template <class W>
constexpr bool fits(int rows, int vectors) {
  return rows * vectors + (rows < vectors ? rows : vectors) + (sizeof(W) == 4 ? 1 : 2) <= kRegisters;
}

// With few rows int4 waits on memory, and each further panel is three more streams to fetch.
template <>
constexpr bool fits<Codes<0>>(int rows, int vectors) {
  return rows < 3 ? vectors <= 2 : rows * vectors + vectors + 3 <= kRegisters;
}

template <int Width, int Rows = kTileRows, class X, class W>
void tile_row(const Strip<X, W>& s, Index row, Index rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return tile_row<Width, Rows - 1>(s, row, rows);
  }
  constexpr int kMost = fits<W>(Rows, 4 * kPanelVectors) ? 4 : fits<W>(Rows, 2 * kPanelVectors) ? 2 : 1;
  constexpr int kPanels = kMost < Width ? kMost : Width;
  for (Index panel = 0; panel < Width; panel += kPanels) tile<Rows, kPanels>(s, row, panel);
}

// Rows first..last-1, in tiles of about equal height, by `Width` panels.
template <int Width = kStrip / kPanel, class X, class W>
void multiply(const Strip<X, W>& s, Index first, Index last) {
  for (Index tiles = pieces(last - first, kTileRows); tiles > 0; --tiles) {
    const Index rows = pieces(last - first, tiles);
    tile_row<Width>(s, first, rows);
    first += rows;
  }
}
