// The codes of an int4 or int3 cache: turning heads, rounding them, and the cells that hold them.
// Turning and rounding give the bits of kernels/packed.py.
#pragma once

template <int Bits>
constexpr int kLevels[8] = {1, 3, 5, 7, 10, 13, 16, 21};
template <>
constexpr int kLevels<3>[8] = {2, 6, 11, 17};
constexpr int kTopLevel = 21;
constexpr int kStrides[] = {69, 76, 84, 92, 102};
constexpr int kLeastExponent = 32;

// In pieces of `order` values. `spare` has room for as many as `x`.
INLINE void hadamard(float* x, float* spare, Index width) {
  const Index order = width & -width;
  float *from = x, *to = spare;
  for (Index done = 1; done < order; done *= 2) {
    for (Index piece = 0; piece < width; piece += order)
      for (Index first = 0; first < order / 2; first += kPanel) {
        const float* __restrict low = from + piece + first;
        float* __restrict pairs = to + piece + 2 * first;
        for (Index i = 0; i < kPanel; ++i)
          pairs[2 * i] = low[i] + low[order / 2 + i], pairs[2 * i + 1] = low[i] - low[order / 2 + i];
      }
    float* const written = to;
    to = from, from = written;
  }
  if (from != x) memcpy(x, from, bytes<float>(width));
}

INLINE Floats unfused(Floats product) { return Floats(Ints(product) & -2); }
INLINE float two_to(int exponent) { return bits_as<float>(lesser(greater(exponent + 127, 1), 254) << 23); }

// Gives a head's scale, and leaves its codes in `codes`.
template <int Bits>
Bf16 round_head(const float* x, Index width, int32_t* codes) {
  constexpr int kCount = 1 << (Bits - 1);
  const int exponent = bits_as<int32_t>(peak_magnitude(x, width)) >> 23;
  if (exponent < kLeastExponent || exponent == 255) {
    for (Index i = 0; i < width; ++i) codes[i] = 0;
    return {uint16_t(exponent == 255 ? 0x7fc0 : 0)};
  }
  const auto size_at = [&](Index i) { return greater(read<Ints>(codes + i), -read<Ints>(codes + i)); };
  Ints total = {}, power = {};
  for (Index i = 0; i < width; i += kLanes) {
    const Ints whole = Ints(load(x + i) * two_to(136 - exponent) + kRounder) - bits_as<int32_t>(kRounder);
    memcpy(codes + i, &whole, sizeof whole);
    total += size_at(i), power += whole * whole;
  }
  const int mean = (sum_of_lanes<int32_t>(total) << 4) / int(width);
  const auto passes = [&](Ints size, int stride, int level) {
    return size > (mean * stride * (kLevels<Bits>[level - 1] + kLevels<Bits>[level]) >> 14);
  };

  int best = 0, along = 0, energy = 0;
  for (const int stride : kStrides) {
    Ints products = {}, squares = {};
    for (Index i = 0; i < width; i += kLanes) {
      const Ints size = size_at(i);
      Ints own = Ints{} + kLevels<Bits>[0];
      UNROLLED for (int level = 1; level < kCount; ++level) own +=
          passes(size, stride, level) & (kLevels<Bits>[level] - kLevels<Bits>[level - 1]);
      products += own * size, squares += own * own;
    }
    const int new_along = sum_of_lanes<int32_t>(products), new_energy = sum_of_lanes<int32_t>(squares);
    if (!best || float(new_along) * float(new_along) * float(energy) > float(along) * float(along) * float(new_energy))
      best = stride, along = new_along, energy = new_energy;
  }
  for (Index i = 0; i < width; i += kLanes) {
    Ints code = (read<Ints>(codes + i) < 0) & kCount;
    UNROLLED for (int level = 1; level < kCount; ++level) code -= passes(size_at(i), best, level);
    memcpy(codes + i, &code, sizeof code);
  }
  const int whole = sum_of_lanes<int32_t>(power);
  const float scale = float((whole / along << 7) + (whole % along << 7) / along) * two_to(exponent - 143);
  return {uint16_t((bits_as<int32_t>(scale) + 0x8000) >> 16)};
}

// The codes and scales of kCell tokens of one head.
template <int Bits>
struct Cell {
  static constexpr Index kLine = 64, kTile = Bits * kLine;
  uint8_t* start;
  Index tiles;  // of keys, and as many of values

  static Index size(Index width) { return 2 * width / kCellWidth * kTile + bytes<Bf16>(2 * kCell); }
  uint8_t* tile(Index side, Index number) const { return start + (side * tiles + number) * kTile; }
  Bf16* scales(Index side) const { return reinterpret_cast<Bf16*>(tile(2, 0)) + side * kCell; }

  void put_key(Index token, const int32_t* codes) const {
    for (Index d = 0; d < tiles * kCellWidth; d += 8)
      for (Index b = 0; b < 4; ++b)
        put(tile(0, d / kCellWidth) + 4 * token + b, d / 8 % 4, codes[d + b] | codes[d + 4 + b] << 4);
  }

  void put_value(Index token, const int32_t* codes) const {
    for (Index d = 0; d < tiles * kCellWidth; d += kCellWidth)
      for (Index c = 0; c < 16; ++c)
        put(tile(1, d / kCellWidth) + 4 * c + token % 4, token / 4, codes[d + c] | codes[d + 16 + c] << 4);
  }

  // Each nibble's level plus `offset`, in every run of 16 bytes. With 3 bits, a nibble's top bit has no part in it.
  static INLINE Words table(int offset) {
    constexpr int kCount = 1 << (Bits - 1);
    int8_t levels[sizeof(Words)];
    for (size_t i = 0; i < sizeof levels; ++i) levels[i] = offset + (i & kCount ? -1 : 1) * kLevels<Bits>[i % kCount];
    return read<Words>(levels);
  }

  // Looks a tile's nibbles up, and writes each line's low ones and high ones as lines of bytes.
  static INLINE void widen(const uint8_t* tile, Words table, uint8_t* to, Index line_stride, Index high_stride) {
    UNROLLED for (Index at = 0; at < kLine; at += sizeof(Words)) {
      Words lines[4] = {};
      UNROLLED for (int l = 0; l < Bits; ++l) {
        lines[l] = read<Words>(tile + l * kLine + at);
        if (Bits == 3) lines[3] |= (lines[l] & 0x88888888) >> (3 - l);
      }
      UNROLLED for (int l = 0; l < 4; ++l) {
        const Words low = look_up(table, lines[l] & 0x0f0f0f0f), high = look_up(table, lines[l] >> 4 & 0x0f0f0f0f);
        memcpy(to + l * line_stride + at, &low, sizeof low);
        memcpy(to + l * line_stride + high_stride + at, &high, sizeof high);
      }
    }
  }

 private:
  // `byte` is in a tile's first line.
  static INLINE void put(uint8_t* byte, Index line, int pair) {
    if (Bits == 4)
      byte[line * kLine] = pair;
    else if (line < 3)
      byte[line * kLine] = (byte[line * kLine] & 0x88) | pair;
    else
      for (int l = 0; l < 3; ++l) byte[l * kLine] = (byte[l * kLine] & 0x77) | (pair << (3 - l) & 0x88);
  }
};
