// A software model of AMX's tiles, after Intel's manual. It aborts wherever the processor would fault.
#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace amx_model {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t widths[16];
  uint8_t heights[16];
};
struct State {
  Config config;
  unsigned char tiles[8][16][64];
};
static thread_local State state;

static struct Count {
  long products = 0;
  ~Count() { std::printf("%s\n", products ? "tiles multiplied" : "tiles unused"); }
} count;

inline void require(bool held, const char* rule) {
  if (!held) std::fprintf(stderr, "AMX would fault: %s\n", rule), std::abort();
}

inline void configure(const void* from) {
  require(state.config.palette == 0, "the last task did not release the tiles");  // our own rule
  state = {};
  std::memcpy(&state.config, from, 64);
  const Config& c = state.config;
  require(c.palette == 1 && c.start_row == 0, "palette 1 starts at row 0");
  for (uint8_t byte : c.reserved) require(byte == 0, "reserved bytes are zero");
  for (int t = 0; t < 16; ++t) {
    require(c.widths[t] <= (t < 8 ? 64 : 0) && c.heights[t] <= (t < 8 ? 16 : 0), "there are 8 tiles of 16 by 64 bytes");
    require((c.widths[t] == 0) == (c.heights[t] == 0), "a tile has both sides or neither");
  }
}

inline auto& tile(int t) {
  require(state.config.palette == 1 && state.config.heights[t], "the tile is configured");
  return state.tiles[t];
}

inline void load(int t, const void* from, long stride) {
  std::memset(tile(t), 0, sizeof tile(t));
  for (int r = 0; r < state.config.heights[t]; ++r)
    std::memcpy(tile(t)[r], static_cast<const char*>(from) + r * stride, state.config.widths[t]);
}

inline void store(int t, void* to, long stride) {
  const auto& rows = tile(t);
  for (int r = 0; r < state.config.heights[t]; ++r)
    std::memcpy(static_cast<char*>(to) + r * stride, rows[r], state.config.widths[t]);
}

// Calls add(sum, row of a, word of b's first row, words) for each output.
template <class Sum, class Add>
void product(int c, int a, int b, const Add& add) {
  const Config& shape = state.config;
  auto &sums = tile(c), &left = tile(a), &right = tile(b);
  require(c != a && c != b && a != b, "a product has three different tiles");
  require(shape.widths[c] % 4 == 0 && shape.widths[c] == shape.widths[b] && shape.heights[c] == shape.heights[a] &&
              shape.widths[a] == 4 * shape.heights[b],
          "a product's shapes fit");
  for (int m = 0; m < shape.heights[c]; ++m)
    for (int n = 0; n < shape.widths[c]; n += 4) {
      Sum sum;
      std::memcpy(&sum, &sums[m][n], 4);
      sum = add(sum, left[m], &right[0][0] + n, shape.heights[b]);
      std::memcpy(&sums[m][n], &sum, 4);
    }
  __atomic_add_fetch(&count.products, 1, __ATOMIC_RELAXED);
}

inline void multiply_bytes(int c, int a, int b) {
  product<uint32_t>(c, a, b, [](uint32_t sum, const unsigned char* x, const unsigned char* w, int words) {
    for (int k = 0; k < 4 * words; ++k) sum += int8_t(x[k]) * int8_t(w[k / 4 * 64 + k % 4]);
    return sum;
  });
}

inline void multiply_bf16(int c, int a, int b) {
  product<float>(c, a, b, [](float sum, const unsigned char* x, const unsigned char* w, int words) {
    const auto value = [](const unsigned char* at) { return __builtin_bit_cast(float, at[0] << 16 | at[1] << 24); };
    float chains[2] = {};
    for (int k = 0; k < 2 * words; ++k)
      chains[k % 2] = std::fma(value(x + 2 * k), value(w + k / 2 * 64 + k % 2 * 2), chains[k % 2]);
    return sum + (chains[0] + chains[1]);
  });
}

}  // namespace amx_model

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig amx_model::configure
#define _tile_release() (amx_model::state = {})
#define _tile_loadd amx_model::load
#define _tile_stored amx_model::store
#define _tile_zero(t) std::memset(amx_model::tile(t), 0, sizeof amx_model::tile(t))
#define _tile_dpbssd amx_model::multiply_bytes
#define _tile_dpbf16ps amx_model::multiply_bf16
