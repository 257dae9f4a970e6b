// Built with -DSAMESAY_HAS_avx2, and so on, for each instruction set that the compiler could build.
#include "dispatch.h"

#include <array>
#include <cstring>
#include <vector>

#include "threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace samesay {
namespace {

enum Place { kPortable, kAvx, kAvx2, kAvxVnni, kAvx512Bw, kAvx512, kAvx512Bf16, kAmx, kNeon, kNeonDotprod, kPlaces };

#if defined(SAMESAY_HAS_amx) && defined(__linux__)
// Linux lets a process use the tiles only once it has asked.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::array<const Kernels*, kPlaces> find_kernels() {
  std::array<const Kernels*, kPlaces> found = {&portable};
#if defined(__x86_64__)
  const auto features = [](unsigned part) {  // eax, ebx, ecx and edx of the extended features
    std::array<unsigned, 4> words = {};
    __get_cpuid_count(7, part, &words[0], &words[1], &words[2], &words[3]);
    return words;
  };
  if (!__builtin_cpu_supports("avx")) return found;
  found[kAvx] = &avx;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found[kAvx2] = &avx2;
#if defined(SAMESAY_HAS_avx_vnni)
  if (features(0)[0] >= 1 && features(1)[0] >> 4 & 1) found[kAvxVnni] = &avx_vnni;
#endif
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return found;
  found[kAvx512Bw] = &avx512bw;
#if defined(SAMESAY_HAS_avx512)
  if (!(features(0)[2] >> 11 & 1)) return found;
  found[kAvx512] = &avx512;
#endif
#if defined(SAMESAY_HAS_avx512_bf16)
  // On Intel's processors that instruction does no more in a cycle than an FMA.
  if (__builtin_cpu_is("amd") && features(0)[0] >= 1 && features(1)[0] >> 5 & 1) found[kAvx512Bf16] = &avx512_bf16;
#endif
#if defined(SAMESAY_HAS_amx) && defined(__linux__)
  constexpr unsigned kBf16TileAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  if ((features(0)[3] & kBf16TileAndInt8) == kBf16TileAndInt8 && may_use_tiles()) found[kAmx] = &amx;
#endif
#elif defined(__aarch64__)
  found[kNeon] = &neon;
#if defined(SAMESAY_HAS_neon_dotprod) && defined(__APPLE__)
  found[kNeonDotprod] = &neon_dotprod;
#elif defined(SAMESAY_HAS_neon_dotprod) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[kNeonDotprod] = &neon_dotprod;
#endif
#endif
  return found;
}

}  // namespace

const Kernels* kernels_for(int32_t isa) {
  static const auto found = find_kernels();
  return isa >= 0 && isa < kPlaces ? found[isa] : nullptr;
}

bool agrees_with_portable(const Kernels& kernels) {
  constexpr Index kRows = 21, kDepth = 320;  // past the edge of every tile and slice
  uint64_t state = 1;
  const auto next = [&] { return uint32_t((state = state * 6364136223846793005 + 1442695040888963407) >> 32); };
  const auto halves = [&](Index count, uint16_t random, uint16_t fixed) {
    std::vector<uint16_t> values(count);
    for (uint16_t& value : values) value = (next() & random) | fixed;
    return values;
  };
  std::vector<float> x(kRows * kDepth), own(kRows * kStrip), expected(own.size());
  for (float& value : x) value = int32_t(next()) * 0x1p-31f;
  const Index groups = kStrip * kDepth / kBlock;
  const auto codes = halves(kStrip * kDepth, 0xffff, 0), floats = halves(2 * kStrip * kDepth, 0x83ff, 0x3c00);
  const auto powers = halves(groups, 0x0f0f, 0x7070), zeros = halves(groups, 0x0f0f, 0);
  for (Type type : {Type::f32, Type::bf16, Type::f16, Type::int8, Type::q8_0, Type::int4, Type::q4_1, Type::mxfp4,
                    Type::nf4, Type::nf4_f32}) {
    const bool is_dense = type == Type::f32 || type == Type::bf16 || type == Type::f16;
    const auto &weights = is_dense ? floats : codes, &scales = type == Type::mxfp4 ? powers : floats;
    Matmul m{x.data(), type, weights.data(), scales.data(), nullptr, expected.data(), kRows, kDepth, kStrip};
    m.offsets = (type == Type::q4_1 ? floats : zeros).data();
    m.group = type == Type::int8 || type == Type::nf4 || type == Type::nf4_f32 ? kGroup : kBlock;
    portable.matmul(m);
    m.out = own.data();
    for (Index rows : {Index{1}, kRows}) {
      m.rows = rows;
      kernels.matmul(m);
      if (std::memcmp(own.data(), expected.data(), rows * kStrip * sizeof(float))) return false;
    }
  }
  return true;
}

EXPORT int samesay_supports(int isa) { return kernels_for(isa) != nullptr; }
EXPORT int samesay_agrees(int isa) { return kernels_for(isa) && agrees_with_portable(*kernels_for(isa)); }
EXPORT void samesay_set_threads(int count) { set_threads(count); }

}  // namespace samesay
