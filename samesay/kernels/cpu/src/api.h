// The boundary between the XLA bindings (ffi.cc) and the kernels (isa.cc, built once per
// instruction set). The kernels trust these arguments; the bindings check them.
#pragma once

#include <cstdint>

namespace samesay {

using Index = int64_t;

// The weight layout, as in kernels/panels.py.
constexpr Index kPanel = 16;  // output columns stored side by side
constexpr Index kStrip = 64;  // output columns are padded to a multiple of this
constexpr Index kGroup = 64;  // int8 or NF4 weights that share one scale
constexpr Index kBlock = 32;  // other groups are multiples of this, and bf16 products are summed this many at a time
constexpr Index kQuad = 4;    // the depth of bf16 weights is padded to a multiple of this
constexpr Index kStripPanels = kStrip / kPanel;

enum class Type { f32, bf16, f16, int8, int4, nf4, q8_0, q4_1, nf4_f32, mxfp4 };

struct Matmul {
  const float* x;  // [rows, depth]
  Type type;
  const void* weights;    // [panels, padded depth, kPanel], with a few depths in each lane if bf16 or quantised
  const void* scales;     // [panels, groups, kPanel], of the type that kernels/quantised.py gives
  const float* residual;  // [rows, columns], or null
  float* out;             // [rows, columns]
  Index rows, depth, columns;
  const void* offsets = nullptr;  // shaped as the scales: int4's zero points, or q4_1's minimums
  Index group = kGroup;
};

struct Attention {
  const float* qkv;  // [tokens, heads + 2 * kv_heads, head_dim]
  Type type;
  // [pages, kv_heads, 2, width * page_size]. Keys are stored [width, page_size] and values
  // [page_size, width], so that neither product needs a sum across vector lanes. The width is
  // head_dim, and for int8 two more: the bytes of a bf16 scale.
  // With a latent they are [pages, 1, 1, page_size * head_dim], and qkv has no value either.
  void* pages;
  const int32_t* starts;      // [sequences + 1]
  const int32_t* lengths;     // [sequences]
  const int32_t* page_table;  // [sequences, table_width]
  float* out;                 // [tokens, heads, head_dim or latent]
  Index sequences, table_width, heads, kv_heads, head_dim, page_size;
  float scale;
  Index window = 0;              // 0: a token sees all before it
  float cap = 0;                 // 0: scores are not capped
  const float* sinks = nullptr;  // [heads], or null
  Index latent = 0;              // if not 0, a value is the first so many features of its key
};

// Attention over an int4 or int3 cache, as in kernels/packed.py.
constexpr Index kCell = 16;       // tokens whose codes lie together
constexpr Index kCellWidth = 32;  // the width of a head is a multiple of this
struct PackedAttention {
  Attention recent;  // over the recent pages, though its qkv is not yet turned
  // [pages, kv_heads, page_size / kCell, cell]. A cell is its keys' tiles, its values' tiles, and the bf16 scales of
  // each. A tile holds kCellWidth channels in four lines of 16 words, and a word's bytes hold two codes each:
  // - of keys, line l, word t, byte b has token t's channels 8l + b and 8l + 4 + b;
  // - of values, line l, word c, byte b has token 4l + b's channels c and 16 + c.
  // With 3 bits there are three lines. Bit l of each code of the fourth is the top bit of its nibble in line l.
  uint8_t* history;
  const int32_t* history_table;  // [sequences, table_width]
  const float* balance;          // [3, kv_heads, head_dim]
  Index bits;
};

// As DeltaRule, StatePages and Trail in kernels/recurrence.py.
struct DeltaRule {
  const float* x;                                 // [tokens, channels + 2 * heads]
  const float *weights, *decay_log, *decay_bias;  // [taps, channels], [heads] and [heads]
  float* matrices;                                // [pages, heads, key_dim, value_dim]
  float* tails;                                   // [pages, taps - 1, channels]
  float* logs;                                    // [pages, page_size, channels + 2 * heads]
  const int32_t *starts, *snapshot, *log, *logged, *pages;
  float* out;  // [tokens, heads * value_dim]
  Index sequences, heads, key_heads, key_dim, value_dim, taps, page_size;
};

struct RmsNorm {
  const float *x, *weight;
  float* out;
  Index rows, width;
  float epsilon;
  bool centred = false;
};

struct Rotate {
  const float* x;          // [rows, heads, head_dim]
  const float *cos, *sin;  // [rows, head_dim / 2]
  float* out;
  Index rows, heads, rotated_heads, head_dim;
};

enum class Curve { swiglu, geglu, clamped_swiglu, glu, gelu, erf_gelu, soft_cap };

struct Pointwise {
  const float* x;  // [rows, width]; or for the first four curves [rows, 2 * width]: the gate, then what it gates
  float* out;
  Index rows, width;
  Curve curve = Curve::swiglu;
  float cap = 0;    // of soft_cap, or the limit of clamped_swiglu
  float alpha = 1;  // of clamped_swiglu
};

enum class Function { multiply, divide, exp, cos, sin };

struct Maths {
  const float* x;  // [rows, width]
  const float* y;  // [rows], for the first two functions
  float* out;
  Index rows, width;
  Function function;
};

struct Route {
  const float* logits;  // [rows, experts]
  const float* bias;    // [experts], or null
  int32_t* chosen;      // [rows, used]
  float* shares;
  Index rows, experts, used;
  bool normalised = false, sigmoid = false;
  Index groups = 1, groups_used = 1;
};

struct Draw {
  const float* logits;   // [rows, vocabulary]
  const uint32_t* keys;  // [rows, 2]
  const float* temperature;
  const int32_t* top_k;
  const float *top_p, *min_p, *floor, *typical_p;
  int32_t* tokens;
  float* logprobs;
  Index rows, vocabulary;
};

struct Logprobs {
  const float* logits;  // [rows, vocabulary]
  const int32_t *tokens, *wanted;
  float* chosen;
  int32_t* top_tokens;  // [rows, capacity]
  float* top_logprobs;
  Index rows, vocabulary, capacity;
};

struct Kernels {
  void (*matmul)(const Matmul&);
  void (*attention)(const Attention&);
  void (*rms_norm)(const RmsNorm&);
  void (*rotate)(const Rotate&);
  void (*pointwise)(const Pointwise&);
  void (*maths)(const Maths&);
  void (*route)(const Route&);
  void (*draw)(const Draw&);
  void (*logprobs)(const Logprobs&);
  void (*delta_rule)(const DeltaRule&);
  void (*packed_attention)(const PackedAttention&);
};

extern const Kernels portable, avx, avx2, avx_vnni, avx512bw, avx512, avx512_bf16, amx, neon, neon_dotprod;

}  // namespace samesay
