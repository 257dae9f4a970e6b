// The kernels for one instruction set: build.py's kernel_flags says how to build them. A set that extends
// another, its SAMESAY_BASE, has only the kernels that its instructions speed up.
//
// All of it has internal linkage and none uses the C++ library's templates. Otherwise the linker
// could keep the AVX-512 copy of a shared function, and hand it to a processor without AVX-512.
#include <fenv.h>
#include <string.h>

#if defined(SAMESAY_neon)
#include <arm_neon.h>
#elif defined(__AVX__)
#include <immintrin.h>
#endif

#include "api.h"
#include "threads.h"

namespace samesay {
namespace {
// clang-format off
#include "simd.h"
#include "vectors.h"
#include "maths.h"
#include "tiles.h"
#include "slices.h"
#include "matmul.h"
#include "bytes.h"
#if defined(SAMESAY_amx)
#include "amx.h"
#elif defined(SAMESAY_avx512_bf16)
#include "pairs.h"
#elif defined(SAMESAY_avx2)
#include "interleaved.h"
#endif
#include "products.h"
#include "attention.h"
#include "codes.h"
#include "packed.h"
#include "rows.h"
#include "recurrence.h"
#include "sampling.h"
#include "routing.h"
// clang-format on

#if defined(SAMESAY_BASE)
template <auto Kernel, class Arguments>
void inherited(const Arguments& arguments) {
  (SAMESAY_BASE.*Kernel)(arguments);
}
#define OR_BASE(kernel) inherited<&Kernels::kernel>
#else
#define OR_BASE(kernel) kernel
#endif

}  // namespace

// A constant, so that none of this file's code runs as the library loads.
extern constexpr Kernels SAMESAY_ISA = {
    matmul,
    OR_BASE(attention),
    OR_BASE(rms_norm),
    OR_BASE(rotate),
    OR_BASE(pointwise),
    OR_BASE(maths),
    OR_BASE(route),
    OR_BASE(draw),
    OR_BASE(logprobs),
    OR_BASE(delta_rule),
#if defined(SAMESAY_amx) || defined(SAMESAY_avx512_bf16)
    OR_BASE(packed_attention),
#else
    packed_attention,
#endif
};

}  // namespace samesay
