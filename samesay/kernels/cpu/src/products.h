// Which product serves a format and a number of rows. All of them give the same bits.
#pragma once

#if defined(SAMESAY_amx)

// With fewer rows a product waits on memory, and the vector units keep up.
constexpr Index kFewestAmxRows = 6;

inline void matmul(const Matmul& m) {
  if (m.rows >= kFewestAmxRows) switch (m.type) {
      case Type::bf16:
        if (m.depth % kBlock) break;
        return multiply_bf16_tiles(m);
      case Type::int8: return multiply_split<Bf16, kGroup>(m);
      case Type::q8_0: return multiply_split<F16, kBlock>(m);
      case Type::int4: return multiply_nibbles<Codes, F16>(m);
      case Type::mxfp4: return multiply_nibbles<Fp4, E8M0>(m);
      default: break;
    }
  SAMESAY_BASE.matmul(m);
}

#elif defined(SAMESAY_avx512_bf16)

inline void matmul(const Matmul& m) {
  m.type == Type::bf16&& m.rows >= 2 * kTileRows&& m.depth % kBlock == 0 ? multiply_bf16_chained(m)
                                                                         : SAMESAY_BASE.matmul(m);
}

#else

template <class Scale, Index Group>
void multiply_int8(const Matmul& m) {
  if constexpr (kSplitsInputs)
    if (m.rows > 2) return multiply_split<Scale, Group>(m);
  multiply_bytes<Scale, Group>(m);
}

template <template <int> class Code, class Scale>
void multiply_int4(const Matmul& m, void (&few_rows)(const Matmul&)) {
  if constexpr (kUnpacksNibbles)
    if (m.rows >= kManyRows) return multiply_nibbles<Code, Scale>(m);
  few_rows(m);
}

inline void matmul(const Matmul& m) {
  switch (m.type) {
#if defined(SAMESAY_BASE)
    default: return SAMESAY_BASE.matmul(m);
#else
    case Type::f32: return multiply_floats<float>(m);
    case Type::bf16:
#if defined(SAMESAY_avx2)
      if (m.rows >= kFewestInterleavedRows && !is_narrow(m)) return multiply_bf16_interleaved(m);
#endif
      return multiply_bf16(m);
    case Type::f16: return multiply_floats<F16>(m);
#endif
    case Type::int8: return multiply_int8<Bf16, kGroup>(m);
    case Type::q8_0: return multiply_int8<F16, kBlock>(m);
    case Type::int4: return multiply_int4<Codes, F16>(m, multiply_codes<int8_t>);
    case Type::q4_1: return multiply_codes<F16>(m);
    case Type::mxfp4: return multiply_int4<Fp4, E8M0>(m, multiply_mxfp4);
    case Type::nf4: return multiply_wide<uint32_t, Bf16, kGroup>(m, kNf4Unit, look_up_nf4);
    case Type::nf4_f32: return multiply_wide<uint32_t, float, kGroup>(m, kNf4Unit, look_up_nf4);
  }
}

#endif
