// The kernels for one instruction set: build with -DSAMESAY_ISA=avx2 -DSAMESAY_avx2, and so on.
//
// All of it has internal linkage and none uses the C++ library's templates. Otherwise the linker
// could keep the AVX-512 copy of a shared function, and hand it to a processor without AVX-512.
#include <string.h>

#if defined(SAMESAY_neon)
#include <arm_neon.h>
#elif defined(__AVX2__)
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
#include "attention.h"
#include "codes.h"
#include "packed.h"
#include "rows.h"
#include "recurrence.h"
#include "sampling.h"
#include "routing.h"
// clang-format on
}  // namespace

const Kernels SAMESAY_ISA = {matmul, attention, rms_norm, rotate,     pointwise,       maths,
                             route,  draw,      logprobs, delta_rule, packed_attention};

}  // namespace samesay
