// Runs every kernel of one instruction set on seeded inputs, and prints a hash of each result.
#include <array>
#include <cstdio>
#include <cstring>
#include <vector>

#include "api.h"
#include "threads.h"

using namespace samesay;
using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

uint32_t next() {
  static uint64_t state = 1;
  return (state = state * 6364136223846793005 + 1442695040888963407) >> 32;
}

Floats floats(size_t count, float size = 1) {
  Floats values(count);
  for (float& x : values) x = static_cast<int32_t>(next()) * 0x1p-31f * size;
  return values;
}

// Finite numbers of a modest size in the given type.
std::vector<uint16_t> stored(Type type, size_t count) {
  std::vector<uint16_t> halves(2 * count);
  const uint16_t exponent = type == Type::f16 ? 0x3000 : type >= Type::int8 ? 0 : 0x3c00;
  for (uint16_t& half : halves) half = (next() & (type >= Type::int8 ? 0xffff : 0x83ff)) | exponent;
  return halves;
}

template <class T>
void report(const char* name, const std::vector<T>& values) {
  uint64_t hash = 0;
  for (const T& value : values) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    hash = (hash ^ bits) * 0x100000001b3;
    if (value != value) std::printf("NaN in %s\n", name);
  }
  std::printf("%s %016llx\n", name, static_cast<unsigned long long>(hash));
}

int main() {
  const Kernels& kernels = SAMESAY_ISA;
  set_threads(2);
  for (Type type : {Type::f32, Type::bf16, Type::f16, Type::int8, Type::int4, Type::nf4, Type::q8_0, Type::q4_1,
                    Type::nf4_f32, Type::mxfp4})
    for (Index rows : {1, 2, 3, 4, 5, 6, 13, 101}) {
      const Index depth = rows == 6 || rows == 101 ? 224 : 203;  // some products need whole blocks
      const Floats x = floats(rows * depth), residual = floats(rows * 150);
      const auto weights = stored(type, 192 * 256), minimums = stored(Type::f16, 192 * 7);
      auto scales = stored(Type::bf16, 192 * 7);
      if (rows == 3 && (type == Type::int4 || type == Type::q8_0 || type == Type::q4_1))
        for (uint16_t& scale : scales) scale &= 0x83ff;  // subnormal in float16
      if (type == Type::mxfp4)
        for (uint16_t& two : scales) two = (next() & 0x0f0f) | 0x7070;
      const std::vector<uint8_t> zeros(192 * 7, rows % 16);
      const void* offsets = type == Type::q4_1 ? static_cast<const void*>(minimums.data()) : zeros.data();
      const bool in_blocks =
          type == Type::q8_0 || type == Type::q4_1 || type == Type::mxfp4 || (type == Type::int4 && rows % 2);
      Floats out(rows * 150);
      kernels.matmul({x.data(), type, weights.data(), scales.data(), residual.data(), out.data(), rows, depth, 150,
                      offsets, in_blocks ? kBlock : kGroup});
      report("matmul", out);
    }

  for (Type type : {Type::f32, Type::bf16, Type::f16, Type::int8})
    for (Index head_dim : {20, 128})
      for (Index page_size : {5, 16}) {
        const Floats qkv = floats(71 * 10 * head_dim, 3);
        auto pages = stored(type, 80 * 4 * page_size * head_dim);
        if (type == Type::int8)
          for (uint16_t& bytes : pages) bytes &= 0x3d3d;  // any two bytes make a modest scale
        const Ints starts = {0, 70, 70, 71}, lengths = {133, 0, 190};
        Ints table(120);
        for (int i = 0; i < 40; ++i) table[i] = 79 - i, table[80 + i] = i;
        Floats out(71 * 6 * head_dim);
        kernels.attention({qkv.data(), type, pages.data(), starts.data(), lengths.data(), table.data(), out.data(), 3,
                           40, 6, 2, head_dim, page_size, 0.2f, page_size == 16 ? 0 : 70, page_size == 16 ? 0.f : 3.f});
        report("attention", out);
      }

  // Over an int4 and an int3 history, which the same call writes.
  for (Index bits : {4, 3}) {
    const Index width = bits == 4 ? 64 : 96;
    const Floats qkv = floats(151 * 10 * width), balance = floats(3 * 2 * width), sinks = floats(6);
    std::vector<uint8_t> history(20 * 2 * 16 * (width * bits / 4 + 4));
    Floats recent(20 * 2 * 2 * 16 * width), out(151 * 6 * width);
    const Ints starts = {0, 150, 151}, lengths = {150, 1};
    Ints table(20);
    for (int i = 0; i < 20; ++i) table[i] = 19 - i;
    kernels.packed_attention(
        {{qkv.data(), Type::f32, recent.data(), starts.data(), lengths.data(), table.data(), out.data(), 2, 10, 6, 2,
          width, 16, 0.2f, bits == 4 ? 0 : 100, bits == 4 ? 0.f : 3.f, sinks.data()},
         history.data(),
         table.data(),
         balance.data(),
         bits});
    report("packed_attention", out);
  }

  // One sequence starts from zeros, and one from a snapshot and a log, with no page for its middle.
  for (auto [key_dim, value_dim, taps] : {std::array<Index, 3>{19, 70, 4}, {128, 128, 7}, {1, 3, 2}}) {
    const Index channels = 4 * key_dim + 6 * value_dim, width = channels + 12;
    const Floats x = floats(21 * width, 4), weights = floats(taps * channels), logs = floats(6, 3),
                 biases = floats(6, 3);
    Floats matrices = floats(6 * 6 * key_dim * value_dim), tails = floats(6 * (taps - 1) * channels);
    Floats inputs = floats(6 * 5 * width), out(21 * 6 * value_dim);
    const Ints starts = {0, 7, 7, 21}, snapshot = {-1, 9, 1}, log = {-1, 9, 5}, logged = {0, 9, 3};
    const Ints pages = {0, 0, 0, 0, 0, 2, 2, 5, 5, -1, -1, -1, -1, -1, 4, 4, 4, 4, 4, 3, 3};
    kernels.delta_rule({x.data(),
                        weights.data(),
                        logs.data(),
                        biases.data(),
                        matrices.data(),
                        tails.data(),
                        inputs.data(),
                        starts.data(),
                        snapshot.data(),
                        log.data(),
                        logged.data(),
                        pages.data(),
                        out.data(),
                        3,
                        6,
                        2,
                        key_dim,
                        value_dim,
                        taps,
                        5});
    report("delta_rule", out), report("matrices", matrices), report("tails", tails), report("logs", inputs);
  }

  for (Type type : {Type::f32, Type::bf16, Type::f16})
    for (Index heads : {3, 21})
      for (Index latent : {0, 70}) {  // sinks, without a latent and with one
        const Floats qkv = floats(71 * (heads + (latent ? 1 : 2)) * 78, 3), sinks = floats(heads, 5);
        auto pages = stored(type, 80 * (latent ? 1 : 2) * 5 * 78);
        const Ints starts = {0, 70, 70, 71}, lengths = {133, 0, 190};
        Ints table(120);
        for (int i = 0; i < 40; ++i) table[i] = 79 - i, table[80 + i] = i;
        Floats out(71 * heads * (latent ? latent : 78));
        kernels.attention({qkv.data(), type, pages.data(), starts.data(), lengths.data(), table.data(), out.data(), 3,
                           40, heads, 1, 78, 5, 0.2f, 0, 0.f, sinks.data(), latent});
        report("attention", out);
      }

  const Floats x = floats(6 * 1010, 9), other = floats(1010);
  Floats out(x.size());
  kernels.rms_norm({x.data(), other.data(), out.data(), 6, 1010, 1e-5f});
  report("rms_norm", out);
  kernels.rotate({x.data(), other.data(), other.data() + 1, out.data(), 6, 5, 3, 202});
  report("rotate", out);
  kernels.rms_norm({x.data(), other.data(), out.data(), 6, 1010, 1e-5f, true});
  report("layer_norm", out);
  for (Curve curve : {Curve::swiglu, Curve::geglu, Curve::clamped_swiglu, Curve::glu, Curve::gelu, Curve::erf_gelu,
                      Curve::soft_cap}) {
    kernels.pointwise({x.data(), out.data(), 6, 505, curve, 3, 1.702f});
    report("pointwise", out);
  }

  for (Function function : {Function::multiply, Function::divide, Function::exp, Function::cos, Function::sin}) {
    Floats given = x;
    for (float& value : given) value = function == Function::exp ? -value * value : value * value * value * 99;
    kernels.maths({given.data(), other.data(), out.data(), 6, 1010, function});
    report("maths", out);
  }

  Ints chosen(6 * 5);
  Floats shares(6 * 5);
  kernels.route({x.data(), nullptr, chosen.data(), shares.data(), 6, 21, 5});
  report("experts", chosen), report("shares", shares);
  kernels.route({x.data(), other.data(), chosen.data(), shares.data(), 6, 21, 5, true, true, 7, 3});
  report("experts", chosen), report("shares", shares);

  const std::vector<uint32_t> keys = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  const Floats temperature = {0, 1, 2, 1, 1, 0.7f}, top_p = {1, 1, 1, 0.8f, 1, 0.9f}, min_p = {0, 0, 0, 0, 0.1f, 0.01f};
  const Ints top_k = {0, 0, 9, 0, 0, 50}, wanted = {0, 1, 2, 3, 4, 4};
  const Floats floor = {0, 0.001f, 0, 0, 0, 0}, typical_p = {1, 1, 0.5f, 1, 1, 0.9f};
  Ints tokens(6), top(24);
  Floats logprobs(6), top_logprobs(24);
  kernels.draw({x.data(), keys.data(), temperature.data(), top_k.data(), top_p.data(), min_p.data(), floor.data(),
                typical_p.data(), tokens.data(), logprobs.data(), 6, 1010});
  report("tokens", tokens), report("sampling_logprobs", logprobs);
  kernels.logprobs(
      {x.data(), tokens.data(), wanted.data(), logprobs.data(), top.data(), top_logprobs.data(), 6, 1010, 4});
  report("logprobs", logprobs), report("top_tokens", top), report("top_logprobs", top_logprobs);
}
