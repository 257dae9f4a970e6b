// The register tiles under every matrix product, attention's too.
//
// docs/arithmetic.md defines the order of each output's sum. Rows and columns are tiled as the
// registers allow, which changes no bit.
#pragma once

// The weights that come next, which a product fetches while it works. Distances are in bytes.
struct Ahead {
  static constexpr Index kDepths = 8;
  const void* first;
  Index panel_stride, step;  // it goes one step for every kDepths of the product
};

// A product `out += x @ w` over kStrip columns. Strides count elements.
template <class W>
struct Strip {
  using Weight = W;
  const float* x;
  Index x_stride;
  const W* w;
  Index depth_stride, panel_stride;
  float* out;
  Index out_stride;
  Index depth;
  Ahead ahead = {w, 0, 0};
};

// What int4, q4_1 and MXFP4 weights multiply: kBlock inputs, rounded to 8 bits.
struct Rounded {
  int8_t values[kBlock];
  float scale;
  union {
    float minus_sum;
    int32_t start;  // for MXFP4: minus their sum times kFp4Zero, in the form that a sum has until settle()
  };
};

// By the type of its inputs: the depth of one slice of a matmul, and how many Xs a row of that takes.
template <class X>
constexpr Index kSlice = sizeof(X) == sizeof(float)     ? 64
                         : sizeof(X) == sizeof(int16_t) ? 128
                                                        : 256;
template <class X>
constexpr Index kSliceRow = sizeof(X) == sizeof(Rounded) ? kSlice<X> / kBlock : kSlice<X>;

// The same product, for such a slice of quantised weights. Fixed strides leave the tiles few addresses to work out.
template <class W, class Scale, Index Group>
struct ScaledStrip {
  using Weight = W;
  static constexpr Index x_stride = kSliceRow<int16_t>, out_stride = kStrip;
  const int16_t* x;
  const W* w;
  Index panel_stride;
  float* out;
  Index depth;
  Ahead ahead;
  const Scale* scales;
  Index scale_stride;
};

// A word holds eight depths of one column: the first four in the low halves of its bytes.
template <int Half>
struct Codes {
  uint32_t word;
};

// For 4-bit codes that count from an Offset: a zero point (int8_t) or a minimum (F16). A group may outlast a slice.
template <class Offset>
struct OffsetStrip {
  using Weight = Codes<0>;
  static constexpr Index x_stride = kSliceRow<Rounded>, out_stride = kStrip;
  const Rounded* x;
  const Codes<0>* w;
  Index panel_stride;
  float* out;
  Index depth;
  Ahead ahead;
  const F16* scales;
  const Offset* offsets;
  Index scale_stride, group, into_group;
};

// The same words, of E2M1 codes. Twice a code's level is an integer from -12 to 12, to which a table adds kFp4Zero.
template <int Half>
struct Fp4 {
  uint32_t word;
};
constexpr uint32_t kFp4Zero = 12;

// For MXFP4, which has a scale for each block.
struct Fp4Strip {
  using Weight = Codes<0>;  // its tiles are as wide as int4's
  static constexpr Index x_stride = kSliceRow<Rounded>, out_stride = kStrip;
  const Rounded* x;
  const Fp4<0>* w;
  Index panel_stride;
  float* out;
  Index depth;
  Ahead ahead;
  const E8M0* scales;
  Index scale_stride;
};

// And for bf16 weights, as they are stored or once widened.
template <template <int> class W>
struct HalvedStrip {
  using Weight = W<0>;
  static constexpr Index x_stride = kSlice<float>, out_stride = kStrip;
  const float* x;
  const W<0>* w;
  Index panel_stride;
  float* out;
  Index depth;
  Ahead ahead;
};

template <class W>
INLINE Floats weights_at(const W* panel, int vector) {
  return load(panel + vector * kLanes);
}
INLINE Pairs weights_at(const int8_t* panel, int vector) { return load_pairs(panel + 2 * vector * kLanes); }
INLINE Pairs weights_at(const int16_t* panel, int vector) { return load_pairs(panel + 2 * vector * kLanes); }
INLINE Floats input_at(const float* x) { return splat(*x); }
INLINE Pairs input_at(const int16_t* x) { return splat_pair(x); }

template <int Half>
INLINE Words weights_at(const Codes<Half>* panel, int vector) {
  return read<Words>(panel + vector * kLanes) >> 4 * Half & 0x0f0f0f0f;
}
INLINE Words input_at(const int8_t* x) { return Words{} + read<uint32_t>(x); }

struct Fp4Table {
  alignas(64) uint8_t levels[4 * kLanes] = {};
  constexpr Fp4Table() {
    constexpr int kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12};
    for (int i = 0; i < 4 * kLanes; ++i) levels[i] = kFp4Zero + (i & 8 ? -1 : 1) * kDoubled[i % 8];
  }
};
constexpr Fp4Table kFp4Table;

template <int Half>
INLINE Words weights_at(const Fp4<Half>* panel, int vector) {
  return look_up(read<Words>(kFp4Table.levels), weights_at(reinterpret_cast<const Codes<Half>*>(panel), vector));
}

// A word holds two depths of one column: the even one in its low half. Widened, a panel has one after the other.
template <int Odd>
struct Halves {
  static constexpr Index kPair = kPanel;
  uint32_t word;
};
template <int Odd>
struct Widened {
  static constexpr Index kPair = 2 * kPanel;
  float value;
};

// Floats with few bits, such as bf16 values. The product of two is exact unless it leaves float32's range, so it need
// not be fused with a sum.
struct Short {
  Floats values;
};
template <int Odd>
INLINE Short weights_at(const Halves<Odd>* panel, int vector) {
  const Words both = read<Words>(panel + vector * kLanes);
  return {Floats(Odd ? both & 0xffff0000 : both << 16)};
}
template <int Odd>
INLINE Short weights_at(const Widened<Odd>* panel, int vector) {
  return {read<Floats>(panel + Odd * kPanel + vector * kLanes)};
}
INLINE Floats multiply_add(Floats a, Short b, Floats c) {
  return kFusesQuickly ? multiply_add(a, b.values, c) : a * b.values + c;
}

// Keeps a pointer in one register. Compilers would work out every address of a tile beforehand, and spill them.
template <class T>
INLINE T* pinned(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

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

// One tile's part in fetching. Its loop calls next() once for every `Depths`.
template <int Panels, int Depths>
class Fetcher {
  const char* at_;
  const Index panel_stride_, step_;

 public:
  INLINE Fetcher(const Ahead& ahead, Index panel)
      : at_(static_cast<const char*>(ahead.first) + panel * ahead.panel_stride),
        panel_stride_(ahead.panel_stride),
        step_(pieces(ahead.step, Ahead::kDepths / Depths)) {}

  INLINE void next() {
    UNROLLED for (int p = 0; p < Panels; ++p) __builtin_prefetch(at_ + p * panel_stride_);
    at_ += step_;
  }
};

template <int Rows, int Panels, class W>
void tile(const Strip<W>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const float* x = s.x + row * s.x_stride;
  const W* w = s.w + panel * s.panel_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  Fetcher<Panels, 1> fetcher(s.ahead, panel);
  Floats sums[Rows][kVectors];
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
      load(out + r * s.out_stride + v * kLanes);
  for (Index k = 0; k < s.depth; ++k, w += s.depth_stride) {
    fetcher.next();
    advance(x + k, s.x_stride, w, s.panel_stride, sums);
  }
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v)
      store(out + r * s.out_stride + v * kLanes, sums[r][v]);
}

// bf16, in the order of AMX's tiles: each block has a chain from zero over its even depths, and one over its odd
// depths.
template <int Rows, int Panels, template <int> class W>
void tile(const HalvedStrip<W>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  constexpr bool kWaits = Rows < 3;  // on memory, and then asking for each line twice is measurably faster
  Fetcher<Panels, kWaits ? 1 : 2> fetcher(s.ahead, panel);
  for (Index block = 0; block < s.depth; block += kBlock) {
    const Index size = lesser(kBlock, s.depth - block);
    const auto chain = [&](const float* x, const auto* w, Floats(&sums)[Rows][kVectors])
        __attribute__((always_inline)) {
      _Pragma("GCC unroll 1") for (const float* end = x + size; x < end; x += 4, w += 2 * w->kPair) {
        fetcher.next();
        advance(x, s.x_stride, w, s.panel_stride, sums);
        if constexpr (kWaits) fetcher.next();
        advance(x + 2, s.x_stride, w + w->kPair, s.panel_stride, sums);
      }
    };
    const float* x = s.x + row * s.x_stride + block;
    const W<0>* w = s.w + panel * s.panel_stride + block / 2 * W<0>::kPair;
    Floats even[Rows][kVectors] = {}, odd[Rows][kVectors] = {}, kept[Rows][kVectors];
    chain(x, w, even);
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) kept[r][v] = even[r][v];
    if constexpr (2 * Rows * kVectors + 4 > kRegisters) asm("" : "+m"(kept));  // the odd chain needs the registers
    chain(x + 1, reinterpret_cast<const W<1>*>(w), odd);
    out = pinned(out);
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) {
      float* to = out + r * s.out_stride + v * kLanes;
      store(to, load(to) + (kept[r][v] + odd[r][v]));
    }
  }
}

// Bytes, and NF4 once looked up: a group's sum is an exact integer. Groups are scaled and added in order.
template <int Rows, int Panels, class W, class Scale, Index Group>
void tile(const ScaledStrip<W, Scale, Group>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const Index scale_stride = s.scale_stride;
  const int16_t* x = s.x + row * s.x_stride;
  const W* w = s.w + panel * s.panel_stride;
  const Scale* scales = s.scales + panel * scale_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  Fetcher<Panels, 4> fetcher(s.ahead, panel);
  for (Index group = 0; group < s.depth; group += Group, scales += kPanel) {
    Ints sums[Rows][kVectors] = {};
    _Pragma("GCC unroll 1") for (Index k = group; k < group + Group; k += 4, w += 4 * kPanel) {
      fetcher.next();
      advance(x + k, s.x_stride, w, s.panel_stride, sums);
      advance(x + k + 2, s.x_stride, w + 2 * kPanel, s.panel_stride, sums);
    }
    out = pinned(out);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats scale = weights_at(scales + v / kPanelVectors * scale_stride, v % kPanelVectors);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        float* to = out + r * s.out_stride + v * kLanes;
        store(to, add_scaled(sums[r][v], scale, load(to)));
      }
    }
  }
}

// int4 and q4_1: likewise for each block. Its offset counts once, times the sum of the inputs.
template <int Rows, int Panels, class Offset>
void tile(const OffsetStrip<Offset>& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const Index x_bytes = s.x_stride * sizeof(Rounded);
  const Rounded* x = s.x + row * s.x_stride;
  const Codes<0>* w = s.w + panel * s.panel_stride;
  const F16* scales = s.scales + panel * s.scale_stride;
  const Offset* offsets = s.offsets + panel * s.scale_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  Fetcher<Panels, 8> fetcher(s.ahead, panel);
  for (Index block = 0, into_group = s.into_group; block < s.depth; block += kBlock, ++x) {
    Ints sums[Rows][kVectors] = {};
    UNROLLED for (Index k = 0; k < kBlock; k += 8, w += kPanel) {
      fetcher.next();
      advance(x->values + k, x_bytes, w, s.panel_stride, sums);
      advance(x->values + k + 4, x_bytes, reinterpret_cast<const Codes<1>*>(w), s.panel_stride, sums);
    }
    out = pinned(out), x = pinned(x);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Index at = v / kPanelVectors * s.scale_stride + v % kPanelVectors * kLanes;
      const Floats scale = load(scales + at), offset = load(offsets + at);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Rounded& input = x[r * s.x_stride];
        const Floats sum = to_floats(settle(sums[r][v]));
        float* to = out + r * s.out_stride + v * kLanes;
        if constexpr (sizeof(Offset) == 1)
          store(to,
                multiply_add(multiply_add(splat(input.minus_sum), Short{offset}, sum), scale * input.scale, load(to)));
        else
          store(to, multiply_add(multiply_add(sum, scale, -offset * input.minus_sum), splat(input.scale), load(to)));
      }
    }
    if ((into_group += kBlock) == s.group) into_group = 0, scales += kPanel, offsets += kPanel;
  }
}

// MXFP4: each block's sum starts from what cancels kFp4Zero. So it ends within 16 * 12 * 127 in each of AVX2's halves.
template <int Rows, int Panels>
void tile(const Fp4Strip& s, Index row, Index panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const Index x_bytes = s.x_stride * sizeof(Rounded);
  const Rounded* x = s.x + row * s.x_stride;
  const Fp4<0>* w = s.w + panel * s.panel_stride;
  const E8M0* scales = s.scales + panel * s.scale_stride;
  float* out = s.out + row * s.out_stride + panel * kPanel;
  Fetcher<Panels, 8> fetcher(s.ahead, panel);
  for (Index block = 0; block < s.depth; block += kBlock, ++x, scales += kPanel) {
    Ints sums[Rows][kVectors];
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
        Ints{} + x[r * s.x_stride].start;
    UNROLLED for (Index k = 0; k < kBlock; k += 8, w += kPanel) {
      fetcher.next();
      advance(x->values + k, x_bytes, w, s.panel_stride, sums);
      advance(x->values + k + 4, x_bytes, reinterpret_cast<const Fp4<1>*>(w), s.panel_stride, sums);
    }
    out = pinned(out), x = pinned(x);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats scale = weights_at(scales + v / kPanelVectors * s.scale_stride, v % kPanelVectors);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        float* to = out + r * s.out_stride + v * kLanes;
        store(to, multiply_add(to_floats(settle(sums[r][v])), scale * x[r * s.x_stride].scale, load(to)));
      }
    }
  }
}

// Whether a tile's sums, shorter side and temporaries all stay in registers.
template <class W>
constexpr bool fits(int rows, int vectors) {
  return rows * vectors + (rows < vectors ? rows : vectors) + (sizeof(W) == 4 ? 1 : 2) <= kRegisters;
}

template <>
constexpr bool fits<Halves<0>>(int rows, int vectors) {
  return fits<Bf16>(rows, vectors);
}

// With one or two rows int4 waits on memory, which is faster read in several runs at once, even if sums then spill.
template <>
constexpr bool fits<Codes<0>>(int rows, int vectors) {
  return rows < 3 ? vectors <= 8 : rows * vectors + vectors + 3 <= kRegisters;
}

template <int Width, int Rows = kTileRows, class Product>
void tile_row(const Product& s, Index row, Index rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return tile_row<Width, Rows - 1>(s, row, rows);
  }
  using W = typename Product::Weight;
  constexpr int kMost = fits<W>(Rows, 4 * kPanelVectors) ? 4 : fits<W>(Rows, 2 * kPanelVectors) ? 2 : 1;
  constexpr int kPanels = kMost < Width ? kMost : Width;
  for (Index panel = 0; panel < Width; panel += kPanels) tile<Rows, kPanels>(s, row, panel);
}

// Rows first..last-1, in tiles of about equal height, by `Width` panels. The tiles share out the fetching, so that
// memory is busy all the while.
template <int Width = kStripPanels, class Product>
INLINE void multiply(const Product& whole, Index first, Index last) {
  const Index count = pieces(last - first, kTileRows);
  if (count == 1) return tile_row<Width>(whole, first, last - first);
  Product s = whole;
  const Index share = s.ahead.step * s.depth / (Ahead::kDepths * count);
  s.ahead.step = pieces(s.ahead.step, count);
  for (Index tiles = count; tiles > 0; --tiles) {
    const Index rows = pieces(last - first, tiles);
    tile_row<Width>(s, first, rows);
    first += rows;
    s.ahead.first = static_cast<const char*>(s.ahead.first) + share;
  }
}
