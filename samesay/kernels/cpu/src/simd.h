// Everything that differs between instruction sets. The kernels are written once on top of this.
//
// No result depends on the vector width: lanes hold independent outputs, and a sum along a row
// always uses kPanel partial sums.
#pragma once

#if defined(SAMESAY_avx512bw)
constexpr int kLanes = 16, kRegisters = 32, kTileRows = 6;
#elif defined(SAMESAY_avx2)
constexpr int kLanes = 8, kRegisters = 16, kTileRows = 6;
#elif defined(SAMESAY_neon)
constexpr int kLanes = 4, kRegisters = 32, kTileRows = 5;
#else
constexpr int kLanes = 4, kRegisters = 16, kTileRows = 2;
#endif

// How bytes.h is used. x86's vector units multiply a signed byte by an unsigned one, so inputs get a bias there.
#if defined(SAMESAY_amx) || defined(SAMESAY_neon)
constexpr uint8_t kInputBias = 0;
#else
constexpr uint8_t kInputBias = 128;
#endif
#if defined(SAMESAY_neon_dotprod)
constexpr bool kSplitsInputs = true;
#else
constexpr bool kSplitsInputs = false;
#endif
constexpr bool kUnpacksNibbles = kLanes > 4 || kSplitsInputs;

constexpr int kPanelVectors = kPanel / kLanes;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Chars __attribute__((vector_size(kLanes)));

struct Bf16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};
struct E8M0 {  // the exponent of a float32. Its least, 2^-127, counts as zero.
  uint8_t bits;
};

#define INLINE inline __attribute__((always_inline))
#define RARE __attribute__((noinline, cold))
#define UNROLLED _Pragma("GCC unroll 32")

template <class T>
INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

template <class T>
INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

// A NaN in `b` is passed over.
template <class T>
INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

INLINE Index pieces(Index size, Index piece) { return (size + piece - 1) / piece; }
template <class T>
INLINE Index bytes(Index count) {
  return count * Index{sizeof(T)};
}
INLINE Index round_up(Index size, Index piece) { return pieces(size, piece) * piece; }

INLINE float widen(float x) { return x; }
INLINE float widen(int8_t x) { return x; }
INLINE float widen(Bf16 x) { return bits_as<float>(uint32_t{x.bits} << 16); }
INLINE float widen(E8M0 x) { return bits_as<float>(uint32_t{x.bits} << 23); }
INLINE float widen(F16 x) {
  const uint32_t rest = x.bits & 0x7fff;
  const float size = rest < 0x400    ? rest * 0x1p-24f
                     : rest < 0x7c00 ? bits_as<float>((rest << 13) + 0x38000000)
                                     : bits_as<float>(rest << 13 | 0x7f800000);
  return x.bits >> 15 ? -size : size;
}

// These round to nearest, ties to even.
INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, Bf16* to) {
  const uint32_t bits = bits_as<uint32_t>(x);
  to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void narrow(float x, F16* to) {
  const uint32_t bits = bits_as<uint32_t>(x), rest = bits & 0x7fffffff;
  const float size = bits_as<float>(rest);
  const uint32_t half = x != x            ? 0x7e00
                        : size >= 0x1p16f ? 0x7c00
                        : size < 0x1p-14f ? bits_as<uint32_t>(size + 0.5f) - 0x3f000000
                                          : (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  to->bits = half | (bits >> 16 & 0x8000);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE void store(float* to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

#if defined(SAMESAY_avx) || (defined(SAMESAY_portable) && !defined(__FP_FAST_FMAF))
constexpr bool kFusesQuickly = false;

// In doubles the product is exact. Rounding the sum twice goes wrong only if the first lands halfway between two
// floats, and then what it lost says which way to go.
typedef double Doubles __attribute__((vector_size(8 * kLanes)));
typedef uint64_t Longs __attribute__((vector_size(8 * kLanes)));
constexpr uint64_t kDropped = (1 << 29) - 1, kHalfway = 1 << 28;  // of a double's bits, as it becomes a float
RARE Floats rounded_once(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) {
    const double product = double{a[i]} * b[i], sum = product + c[i], part = sum - product;
    const double lost = (product - (sum - part)) + (c[i] - part);
    const uint64_t bits = bits_as<uint64_t>(sum);
    c[i] =
        lost == 0 || (bits & kDropped) != kHalfway ? sum : bits_as<double>(bits + ((lost > 0) == (sum > 0) ? 1 : -1));
  }
  return c;
}
#if defined(SAMESAY_avx)  // which compares only floats in 256 bits, and whose conversions compilers would split
template <bool OftenExact = false>
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  constexpr uint64_t kOne = uint64_t{1023} << 52;
  const Doubles product = _mm256_cvtps_pd(a) * _mm256_cvtps_pd(b), addend = _mm256_cvtps_pd(c), sum = product + addend;
  const Doubles dropped = _mm256_or_pd(_mm256_and_pd(sum, Doubles(Longs{} + kDropped)), Doubles(Longs{} + kOne));
  const auto halfway = Doubles(dropped == Doubles(Longs{} + (kOne | kHalfway)));
  const auto inexact = _mm256_or_pd(Doubles(sum - product != addend), Doubles(sum - addend != product));
  return _mm256_testz_pd(halfway, OftenExact ? inexact : halfway) ? _mm256_cvtpd_ps(sum) : rounded_once(a, b, c);
}
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  const Doubles sum = product + __builtin_convertvector(c, Doubles);
  const Ints halfway = (__builtin_convertvector(Longs(sum), Words) & uint32_t{kDropped}) == uint32_t{kHalfway};
  uint64_t halves[2];
  memcpy(halves, &halfway, sizeof halves);
  return halves[0] | halves[1] ? rounded_once(a, b, c) : __builtin_convertvector(sum, Floats);
}
#endif
#else
constexpr bool kFusesQuickly = true;
#endif

// Each instruction set gives:
// - a * b + c with one rounding, and loads that widen to f32;
// - Pairs, two 16-bit integers a lane, with sum + a.first * b.first + a.second * b.second;
// - the same for Words that hold four signed bytes and four codes a lane, which on x86 may pass 127. A few such
//   steps make a sum, which has a form of its own until settle(): each pair of bytes may have only 16 bits;
// - look_up and zip, which move bytes within each run of 16;
// - whether a comparison held in any lane.
#if defined(SAMESAY_avx512bw)

using Pairs = __m512i;
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load(const Bf16* p) { return Floats(Words(_mm512_cvtepu16_epi32(read<__m256i>(p))) << 16); }
INLINE Floats load(const F16* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE Floats load(const E8M0* p) { return Floats(Words(_mm512_cvtepu8_epi32(read<__m128i>(p))) << 23); }
INLINE Pairs load_pairs(const int8_t* p) { return _mm512_cvtepi8_epi16(read<__m256i>(p)); }
INLINE Pairs splat_pair(const int16_t* p) { return _mm512_set1_epi32(read<int32_t>(p)); }
INLINE Floats load(const int8_t* p) { return to_floats(Ints(_mm512_cvtepi8_epi32(read<__m128i>(p)))); }
INLINE Pairs load_pairs(const int16_t* p) { return read<Pairs>(p); }
#if defined(SAMESAY_avx512)
INLINE Ints multiply_add(Pairs a, Pairs b, Ints sum) { return Ints(_mm512_dpwssd_epi32(Pairs(sum), a, b)); }
INLINE Ints multiply_add(Words bytes, Words codes, Ints sum) {
  return Ints(_mm512_dpbusd_epi32(Pairs(sum), Pairs(codes), Pairs(bytes)));
}
INLINE Ints settle(Ints sum) { return sum; }
#else
INLINE Ints settle(Ints sum) { return Ints(_mm512_madd_epi16(Pairs(sum), _mm512_set1_epi16(1))); }
#endif
INLINE Words look_up(Words table, Words at) { return Words(_mm512_shuffle_epi8(Pairs(table), Pairs(at))); }
INLINE Words zip_low(Words a, Words b) { return Words(_mm512_unpacklo_epi8(Pairs(a), Pairs(b))); }
INLINE Words zip_high(Words a, Words b) { return Words(_mm512_unpackhi_epi8(Pairs(a), Pairs(b))); }
INLINE bool any(Ints held) { return _mm512_test_epi32_mask(Pairs(held), Pairs(held)); }

#elif defined(SAMESAY_avx2)

using Pairs = __m256i;
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load(const Bf16* p) { return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(p))) << 16); }
INLINE Floats load(const F16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE Floats load(const E8M0* p) {
  return Floats(Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)))) << 23);
}
INLINE Pairs load_pairs(const int8_t* p) { return _mm256_cvtepi8_epi16(read<__m128i>(p)); }
INLINE Pairs splat_pair(const int16_t* p) { return _mm256_set1_epi32(read<int32_t>(p)); }
INLINE Floats load(const int8_t* p) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)))));
}
INLINE Pairs load_pairs(const int16_t* p) { return read<Pairs>(p); }
#if defined(SAMESAY_avx_vnni)
INLINE Ints multiply_add(Pairs a, Pairs b, Ints sum) { return Ints(_mm256_dpwssd_avx_epi32(Pairs(sum), a, b)); }
INLINE Ints multiply_add(Words bytes, Words codes, Ints sum) {
  return Ints(_mm256_dpbusd_avx_epi32(Pairs(sum), Pairs(codes), Pairs(bytes)));
}
INLINE Ints settle(Ints sum) { return sum; }
#else
INLINE Ints settle(Ints sum) { return Ints(_mm256_madd_epi16(Pairs(sum), _mm256_set1_epi16(1))); }
#endif
INLINE Words look_up(Words table, Words at) { return Words(_mm256_shuffle_epi8(Pairs(table), Pairs(at))); }
INLINE Words zip_low(Words a, Words b) { return Words(_mm256_unpacklo_epi8(Pairs(a), Pairs(b))); }
INLINE Words zip_high(Words a, Words b) { return Words(_mm256_unpackhi_epi8(Pairs(a), Pairs(b))); }
INLINE bool any(Ints held) { return _mm256_movemask_epi8(Pairs(held)); }

#elif defined(SAMESAY_avx)

// Its integers have only 128 bits, and it has no FMA or float16.
using Pairs = __m128i;
INLINE Pairs low_half(const void* p) { return _mm_loadl_epi64(static_cast<const Pairs*>(p)); }
INLINE Floats load(const Bf16* p) { return Floats(_mm_unpacklo_epi16(Pairs{}, low_half(p))); }
INLINE Floats load(const F16* p) {
  const Ints bits = Ints(_mm_cvtepu16_epi32(low_half(p))), rest = bits & 0x7fff;
  const Ints normal = ((rest << 13) + 0x38000000) | ((rest >= 0x7c00) & 0x7f800000);
  return Floats(Words(rest < 0x400 ? Ints(to_floats(rest) * 0x1p-24f) : normal) | Words(bits ^ rest) << 16);
}
INLINE Floats load(const E8M0* p) { return Floats(Words(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(read<int>(p)))) << 23); }
INLINE Pairs load_pairs(const int8_t* p) { return _mm_cvtepi8_epi16(low_half(p)); }
INLINE Pairs splat_pair(const int16_t* p) { return Pairs(_mm_set1_ps(read<float>(p))); }
INLINE Floats load(const int8_t* p) { return to_floats(Ints(_mm_cvtepi8_epi32(_mm_cvtsi32_si128(read<int>(p))))); }
INLINE Pairs load_pairs(const int16_t* p) { return read<Pairs>(p); }
INLINE Ints settle(Ints sum) { return Ints(_mm_madd_epi16(Pairs(sum), _mm_set1_epi16(1))); }
INLINE Words look_up(Words table, Words at) { return Words(_mm_shuffle_epi8(Pairs(table), Pairs(at))); }
INLINE Words zip_low(Words a, Words b) { return Words(_mm_unpacklo_epi8(Pairs(a), Pairs(b))); }
INLINE Words zip_high(Words a, Words b) { return Words(_mm_unpackhi_epi8(Pairs(a), Pairs(b))); }
INLINE bool any(Ints held) { return _mm_movemask_epi8(Pairs(held)); }

#elif defined(SAMESAY_neon)

struct Pairs {
  int16x4_t first, second;
};
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load(const Bf16* p) { return Floats(vshll_n_u16(read<uint16x4_t>(p), 16)); }
INLINE Floats load(const F16* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
INLINE Floats load(const E8M0* p) { return Floats(Words{p[0].bits, p[1].bits, p[2].bits, p[3].bits} << 23); }
INLINE Pairs load_pairs(const int8_t* p) {
  const int16x4_t both = read<int16x4_t>(p);
  return {vshr_n_s16(vshl_n_s16(both, 8), 8), vshr_n_s16(both, 8)};
}
INLINE Pairs splat_pair(const int16_t* p) { return {vld1_dup_s16(p), vld1_dup_s16(p + 1)}; }
INLINE Ints multiply_add(Pairs a, Pairs b, Ints sum) {
  return vmlal_s16(vmlal_s16(sum, a.first, b.first), a.second, b.second);
}
INLINE Floats load(const int8_t* p) { return to_floats(Ints{p[0], p[1], p[2], p[3]}); }
INLINE Pairs load_pairs(const int16_t* p) {
  const int16x4x2_t both = vld2_s16(p);
  return {both.val[0], both.val[1]};
}
INLINE Ints multiply_add(Words bytes, Words codes, Ints sum) {
  const int8x16_t a = int8x16_t(bytes), b = int8x16_t(codes);
#if defined(SAMESAY_neon_dotprod)
  return vdotq_s32(sum, a, b);
#else
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
INLINE Ints settle(Ints sum) { return sum; }
INLINE Words look_up(Words table, Words at) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(at))); }
INLINE Words zip_low(Words a, Words b) { return Words(vzip1q_u8(uint8x16_t(a), uint8x16_t(b))); }
INLINE Words zip_high(Words a, Words b) { return Words(vzip2q_u8(uint8x16_t(a), uint8x16_t(b))); }
INLINE bool any(Ints held) { return vmaxvq_u32(uint32x4_t(held)); }

#else

struct Pairs {
  Ints first, second;
};
#if defined(__FP_FAST_FMAF)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  UNROLLED for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#endif
template <class T>
INLINE Floats load(const T* p) {
  return Floats{widen(p[0]), widen(p[1]), widen(p[2]), widen(p[3])};
}
template <class T>
INLINE Pairs load_pairs(const T* p) {
  return {Ints{p[0], p[2], p[4], p[6]}, Ints{p[1], p[3], p[5], p[7]}};
}
INLINE Pairs splat_pair(const int16_t* p) { return {Ints{} + p[0], Ints{} + p[1]}; }
INLINE Ints multiply_add(Pairs a, Pairs b, Ints sum) { return sum + a.first * b.first + a.second * b.second; }
INLINE Ints multiply_add(Words bytes, Words codes, Ints sum) {
  UNROLLED for (int shift = 0; shift < 32; shift += 8) sum +=
      (Ints(bytes << (24 - shift)) >> 24) * Ints(codes >> shift & 127);
  return sum;
}
INLINE Ints settle(Ints sum) { return sum; }

typedef uint8_t Bytes __attribute__((vector_size(16)));
template <class Byte>
INLINE Words from_bytes(const Byte& byte) {
  Bytes bytes = {};
  for (int i = 0; i < 16; ++i) bytes[i] = byte(i);
  return Words(bytes);
}
INLINE Words look_up(Words table, Words at) {
  return from_bytes([&](int i) { return Bytes(table)[Bytes(at)[i]]; });
}
INLINE Words zip_low(Words a, Words b) {
  return from_bytes([&](int i) { return Bytes(i % 2 ? b : a)[i / 2]; });
}
INLINE Words zip_high(Words a, Words b) {
  return from_bytes([&](int i) { return Bytes(i % 2 ? b : a)[8 + i / 2]; });
}
INLINE bool any(Ints held) { return held[0] | held[1] | held[2] | held[3]; }

#endif

#if defined(SAMESAY_avx) || (defined(SAMESAY_avx2) && !defined(SAMESAY_avx_vnni)) || \
    (defined(SAMESAY_avx512bw) && !defined(SAMESAY_avx512))
// x86 without VNNI. With intrinsics, compilers regroup the sums and run out of registers.
INLINE Ints multiply_add(Pairs a, Pairs b, Ints sum) {
  Ints product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
  return sum;
}
INLINE Ints multiply_add(Words bytes, Words codes, Ints sum) {  // two 16-bit sums a lane: 16 * 16 * 127 fits
  Ints product;
  asm("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(bytes), "v"(codes));
  return sum;
}
#endif

// multiply_add for a group's sum and its scale. Their product has few bits, so it often lands exactly between two
// floats.
INLINE Floats add_scaled(Ints sum, Floats scale, Floats to) {
#if defined(SAMESAY_avx)
  return multiply_add<true>(to_floats(sum), scale, to);
#else
  return multiply_add(to_floats(sum), scale, to);
#endif
}
