// Stands SIMDe in for the AVX-512 and VNNI intrinsics, so that those kernels run on an AVX2 processor.
#define SIMDE_NO_INLINE  // inlined, they take minutes to compile
#include <immintrin.h>
#include <simde/x86/avx512.h>
#include <string.h>

// The intrinsics that SIMDe lacks, or does not fuse, run as two AVX2 halves.
template <class Half, class Function>
__attribute__((noinline)) __m512 by_halves(Function half) {
  const Half halves[2] = {half(0), half(1)};
  __m512 whole;
  memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
Half part(const Whole& whole, int which) {
  Half half;
  memcpy(&half, reinterpret_cast<const char*>(&whole) + which * sizeof half, sizeof half);
  return half;
}

#define _mm512_fmadd_ps(a, b, c) \
  by_halves<__m256>([&](int i) { return _mm256_fmadd_ps(part<__m256>(a, i), part<__m256>(b, i), part<__m256>(c, i)); })
#define _mm512_cvtph_ps(x) by_halves<__m256>([&](int i) { return _mm256_cvtph_ps(part<__m128i>(x, i)); })
#define _mm512_cvtepu16_epi32(x) by_halves<__m256i>([&](int i) { return _mm256_cvtepu16_epi32(part<__m128i>(x, i)); })
#define _mm512_cvtepi8_epi16 simde_mm512_cvtepi8_epi16
#define _mm512_set1_epi32 simde_mm512_set1_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_unpacklo_epi8 simde_mm512_unpacklo_epi8
#define _mm512_unpackhi_epi8 simde_mm512_unpackhi_epi8
#define _mm512_cvtepi8_epi32(x) by_halves<__m256i>([&](int i) { return _mm256_cvtepi8_epi32(__m128i{x[i], 0}); })
#define _mm512_cvtepu8_epi32(x) by_halves<__m256i>([&](int i) { return _mm256_cvtepu8_epi32(__m128i{x[i], 0}); })
#define _mm512_test_epi32_mask simde_mm512_test_epi32_mask
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// The product of the high halves is added first.
template <class Halves>
__attribute__((noinline)) __m512 add_pairs(__m512 sums, Halves a, Halves b) {
  for (int i = 0; i < 16; ++i) {
    const unsigned x = part<unsigned>(a, i), y = part<unsigned>(b, i);
    sums[i] = __builtin_fmaf(part<float>(x & ~0xffffu, 0), part<float>(y & ~0xffffu, 0), sums[i]);
    sums[i] = __builtin_fmaf(part<float>(x << 16, 0), part<float>(y << 16, 0), sums[i]);
  }
  return sums;
}
#define _mm512_dpbf16_ps add_pairs
