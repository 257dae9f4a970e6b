// Products on AMX's tiles. Tiles 0 to 3 hold the sums of 16 rows by a strip, tile 4 inputs, and 5 to 7 weights.
//
// A tile always has 16 rows. Those past a task's last are computed from whatever lies there, and are never read.
#pragma once

constexpr Index kAmxRows = 16;
static_assert(kBand % kAmxRows == 0 && kAmxRows <= kSpareRows && kLanes == kPanel);

// GCC does not know that the tile instructions touch memory.
INLINE void fence() { asm volatile("" : : : "memory"); }

// Shapes the tiles for a product over so many bytes of each row of inputs.
inline void configure_tiles(Index width) {
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t widths[16] = {};
    uint8_t heights[16] = {};
  } config;
  for (int t = 0; t < 8; ++t) config.widths[t] = t == 4 ? width : 64, config.heights[t] = t > 4 ? width / 4 : kAmxRows;
  asm volatile("" : : "r"(&config) : "memory");
  _tile_loadconfig(&config);
  asm volatile("" : : "r"(&config) : "memory");
}

// Holds the tiles from a task's first slice to its last, so that other code in the process finds them unused.
struct HeldTiles {
  const bool is_last;

  INLINE HeldTiles(const Slice& slice, const Slice& next, Index width) : is_last(next.first == 0) {
    if (slice.first == 0) configure_tiles(width);
    fence();
  }
  INLINE ~HeldTiles() {
    if (is_last) _tile_release();
  }
};

// Tiles are named by literals, so these are macros. Some compilers' own do not bracket their arguments.
#define MULTIPLY_TILES(product, x, x_stride, w, panel_stride) \
  _tile_loadd(4, (x), (x_stride));                            \
  _tile_loadd(5, (w), 64);                                    \
  product(0, 4, 5);                                           \
  _tile_loadd(6, ((w) + (panel_stride)), 64);                 \
  product(1, 4, 6);                                           \
  _tile_loadd(7, ((w) + 2 * (panel_stride)), 64);             \
  product(2, 4, 7);                                           \
  _tile_loadd(5, ((w) + 3 * (panel_stride)), 64);             \
  product(3, 4, 5)
#define MOVE_SUMS(move, sums, stride)       \
  move(0, (sums), (stride));                \
  move(1, ((sums) + kPanel), (stride));     \
  move(2, ((sums) + 2 * kPanel), (stride)); \
  move(3, ((sums) + 3 * kPanel), (stride))

// Fetches part `part` of `parts` of the slice that comes next.
INLINE void fetch_part(const Ahead& ahead, Index depth, Index part, Index parts) {
  const Index lines = pieces(ahead.step * depth / Ahead::kDepths, 64);
  for (Index line = lines * part / parts; line < lines * (part + 1) / parts; ++line)
    UNROLLED for (int p = 0; p < kStripPanels; ++p)
        __builtin_prefetch(static_cast<const char*>(ahead.first) + p * ahead.panel_stride + 64 * line, 0, 2);
}

// The depth must be whole blocks. The weights are read as they lie.
inline void multiply_bf16_tiles(const Matmul& m) {
  constexpr Index kDepth = kSlice<Bf16>;
  const auto x = bf16_rows(m, [](Ints bits) { return bits; });
  const Stored<Halves<0>, 2> weights(m.weights, m.depth);
  each_slice(m, x, nullptr, [&](const Bf16* inputs, Index rows, const Slice& s, const Slice& next, float* sums) {
    const HeldTiles held(s, next, bytes<Bf16>(kBlock));
    const Index blocks = s.depth / kBlock, steps = pieces(rows, kAmxRows) * blocks;
    const Ahead ahead = weights.ahead(next);
    const Halves<0>* w = weights.at(s);
    for (Index row = 0, step = 0; row < rows; row += kAmxRows) {
      MOVE_SUMS(_tile_loadd, sums + row * kStrip, bytes<float>(kStrip));
      for (Index k = 0; k < s.depth; k += kBlock) {
        fetch_part(ahead, next.depth, step++, steps);
        MULTIPLY_TILES(_tile_dpbf16ps, inputs + row * kDepth + k, bytes<Bf16>(kDepth), w + k / 2 * kPanel,
                       weights.panel_stride);
      }
      MOVE_SUMS(_tile_stored, sums + row * kStrip, bytes<float>(kStrip));
    }
    fence();
  });
}

// The tiles work on one group while the vector units scale the one before.
template <class X, Index Group>
void multiply_unpacked(const ByteStrip<X, Group> s, Index rows, const Slice& slice, const Slice& next) {
  constexpr Index kPanelStride = Unpacked<X, Group>::kPanelStride, kRowBytes = s.x_stride * sizeof(X);
  alignas(64) int32_t sums[2][1 + kIsSplit<X>][kAmxRows * kStrip];
  const Index groups = s.depth / Group, steps = pieces(rows, kAmxRows) * groups;
  const HeldTiles held(slice, next, Group);
  const auto pass = [&](const int8_t* inputs, Index group, int32_t* to) __attribute__((always_inline)) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    MULTIPLY_TILES(_tile_dpbssd, inputs, kRowBytes, s.w->quads + group * Group / 4 * kPanel, kPanelStride);
    MOVE_SUMS(_tile_stored, to, bytes<int32_t>(kStrip));
  };
  const auto start = [&](Index row, Index group, auto& to) __attribute__((always_inline)) {
    const X* x = s.x + row * s.x_stride;
    if constexpr (kIsSplit<X>)
      pass(x->low + group * Group, group, to[0]), pass(x->high + group * Group, group, to[1]);
    else
      pass(x[group].values, group, to[0]);
  };
  const auto finish = [&](Index row, Index group, const auto& from) __attribute__((always_inline)) {
    for (Index r = 0; r < lesser(kAmxRows, rows - row); ++r) UNROLLED for (Index c = 0; c < kStrip; c += kLanes) {
        Ints sum = read<Ints>(from[0] + r * kStrip + c);
        if constexpr (kIsSplit<X>)
          sum += read<Ints>(from[1] + r * kStrip + c) * 256 + read<Ints>(s.w->starts[group] + c);
        float* to = s.out + (row + r) * kStrip + c;
        const Floats scale = scaled(load(s.w->scales[group] + c), s.x + (row + r) * s.x_stride, group);
        store(to, multiply_add(to_floats(sum), scale, load(to)));
      }
  };
  Index step = 0, last_row = 0, last_group = 0;
  for (Index row = 0; row < rows; row += kAmxRows)
    for (Index group = 0; group < groups; last_row = row, last_group = group++, ++step) {
      fetch_part(s.ahead, next.depth, step, steps);
      start(row, group, sums[step % 2]);
      if (step) finish(last_row, last_group, sums[1 - step % 2]);
      fence();
    }
  finish(last_row, last_group, sums[1 - step % 2]);
}
