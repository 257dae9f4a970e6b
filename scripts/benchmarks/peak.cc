// Multiply-adds on registers alone, with the instructions that one instruction set's kernels use for each format.
#include <cstring>
#include <initializer_list>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "api.h"

using namespace samesay;
#include "simd.h"

namespace {

// Twelve sums that do not wait for each other. It returns how many multiply-adds that was.
template <class Sum, class Step>
double repeat(Index times, int each, const Step& step) {
  Sum sums[12];
  UNROLLED for (int i = 0; i < 12; ++i) sums[i] = Sum(Ints{} + i);
  for (Index time = 0; time < times; ++time) UNROLLED for (Sum& sum : sums) sum = step(sum);
  for (Sum sum : sums) asm volatile("" : : "m"(sum));
  return 12.0 * times * each;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) double multiply_adds(int bits, Index times, const void* zeros) {
#if defined(SAMESAY_amx)
  alignas(64) uint8_t config[64] = {1};
  for (int t = 0; t < 8; ++t) config[16 + 2 * t] = 64, config[48 + t] = 16;
  asm volatile("" : : "r"(config) : "memory");
  _tile_loadconfig(config);
#define FOUR(product) \
  product(0, 4, 5);   \
  product(1, 4, 5);   \
  product(2, 4, 5);   \
  product(3, 4, 5)
  for (Index time = 0; time < times / 8; ++time)
    if (bits == 16) {
      FOUR(_tile_dpbf16ps);
    } else {
      FOUR(_tile_dpbssd);
    }
  _tile_release();
  return times / 8 * 4.0 * 16 * 16 * (bits == 4 ? 64 : 32);
#else
  const Words words = read<Words>(zeros);
  const Pairs pairs = load_pairs(static_cast<const int16_t*>(zeros));
  if (bits == 4 || (bits == 8 && kSplitsInputs))
    return repeat<Ints>(times, 16 / bits * kLanes, [=](Ints sum) { return multiply_add(words, words, sum); });
  if (bits == 8) return repeat<Ints>(times, 2 * kLanes, [=](Ints sum) { return multiply_add(pairs, pairs, sum); });
#if defined(SAMESAY_avx512_bf16)
  const auto halves = __m512bh(words);
  return repeat<Floats>(times, 2 * kLanes, [=](Floats sum) { return Floats(_mm512_dpbf16_ps(sum, halves, halves)); });
#else
  if constexpr (!kFusesQuickly)  // as in the tiles, bfloat16 products are then not fused
    return repeat<Floats>(times, kLanes, [=](Floats sum) { return sum * Floats(words) + Floats(words); });
  return repeat<Floats>(times, kLanes, [=](Floats sum) { return multiply_add(Floats(words), Floats(words), sum); });
#endif
#endif
}
