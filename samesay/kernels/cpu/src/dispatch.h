// The kernels that this processor can run.
#pragma once

#include "api.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace samesay {

// By their place in build.py's INSTRUCTION_SETS. Null if the processor, the system or the compiler lacks them.
const Kernels* kernels_for(int32_t isa);

// Whether these kernels multiply every format exactly as the portable ones do, on seeded inputs.
bool agrees_with_portable(const Kernels& kernels);

}  // namespace samesay
