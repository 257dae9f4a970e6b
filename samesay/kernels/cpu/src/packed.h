// Attention over an int4 or int3 cache. A query meets position 0, then the history a span at a time, and then its own
// block, which is a span too. The first and the last are attention.h's work on the recent pages.
//
// The history's products are exact sums of integers: levels times a query in bytes, and levels times a span's weights.
#pragma once

// Four steps of two such products fit in 16 bits. A key's levels are raised by kTopLevel, so that none is negative.
constexpr int kTopQuery = 97, kTopWeight = 127, kSteps = 4;
constexpr int kByteRows = kRegisters == 32 ? 6 : 3, kByteVectors = 2;

// Calls done(row, column, sums) for x[rows][depth] times levels[depth / 4][columns][4].
template <bool SignedLevels, int Rows = kByteRows, class Done>
INLINE void multiply_bytes(const int8_t* x, const uint8_t* levels, Index depth, Index columns, Index first_row,
                           Index last_row, const Done& done) {
  for (; first_row + Rows <= last_row; first_row += Rows)
    for (Index column = 0; column < columns; column += kByteVectors * kLanes) {
      Ints totals[Rows][kByteVectors] = {};
      for (Index at = 0; at < depth; at += 4 * kSteps) {
        Ints sums[Rows][kByteVectors] = {};
        UNROLLED for (int step = 0; step < kSteps; ++step) {
          const uint8_t* line = levels + (at + 4 * step) * columns + 4 * column;
          UNROLLED for (int r = 0; r < Rows; ++r) {
            const Words four = Words{} + read<uint32_t>(x + (first_row + r) * depth + at + 4 * step);
            UNROLLED for (int v = 0; v < kByteVectors; ++v) {
              const Words own = read<Words>(line + v * sizeof(Words));
              sums[r][v] = SignedLevels ? multiply_add(own, four, sums[r][v]) : multiply_add(four, own, sums[r][v]);
            }
          }
        }
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kByteVectors; ++v) totals[r][v] +=
            settle(sums[r][v]);
      }
      UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kByteVectors; ++v)
          done(first_row + r, column + v * kLanes, totals[r][v]);
    }
  if constexpr (Rows > 1) multiply_bytes<SignedLevels, Rows - 1>(x, levels, depth, columns, first_row, last_row, done);
}

// The cells of one head of one sequence.
template <int Bits>
struct Cells {
  const PackedAttention& p;
  Index sequence, head;

  Cell<Bits> cell_of(Index position) const {
    const Attention& a = p.recent;
    const Index page = p.history_table[sequence * a.table_width + position / a.page_size];
    const Index cell = ((page * a.kv_heads + head) * a.page_size + position % a.page_size) / kCell;
    return {p.history + cell * Cell<Bits>::size(a.head_dim), a.head_dim / kCellWidth};
  }

  void append(Index position, const float* key, const float* value, int32_t* spare) const {
    const Cell<Bits> cell = cell_of(position);
    const Index token = position % kCell, width = p.recent.head_dim;
    cell.scales(0)[token] = round_head<Bits>(key, width, spare), cell.put_key(token, spare);
    cell.scales(1)[token] = round_head<Bits>(value, width, spare), cell.put_value(token, spare);
  }
};

template <class Action>
INLINE void with_cells(const PackedAttention& p, Index sequence, Index head, const Action& action) {
  p.bits == 4 ? action(Cells<4>{p, sequence, head}) : action(Cells<3>{p, sequence, head});
}

// What some queries need to go through a history.
struct Reader {
  struct Query {
    float step;
    int32_t raised;  // what the keys' raised levels add to its sums
  };
  Index width;
  uint8_t *keys, *values;  // a span's levels: [width / 4][kSpan][4] and [kSpan / 4][width][4]
  int8_t *queries, *weights;
  float* steps;  // of each row's weights
  Query* rounded;
  alignas(64) float scales[2][kSpan];

  static Index size(Index rows, Index width) {
    return (2 * kSpan + rows) * width + rows * (kSpan + sizeof(float) + sizeof(Query));
  }

  Reader(Index rows, Index width, void* memory) : width(width) {
    keys = static_cast<uint8_t*>(memory), values = keys + kSpan * width;
    queries = reinterpret_cast<int8_t*>(values + kSpan * width), weights = queries + rows * width;
    steps = reinterpret_cast<float*>(weights + rows * kSpan), rounded = reinterpret_cast<Query*>(steps + rows);
  }

  void round_query(Index row, const float* query) const {
    const Rounder rounder(query, width, kTopQuery);
    const Words sum = rounder.round<Chars>(query, width, queries + row * width, width);
    rounded[row] = {rounder.scale, int32_t(sum_of_lanes<uint32_t>(sum) * kTopLevel)};
  }

  // Widens the span at `span`, and starts to fetch the next if that is short of `end`.
  template <int Bits>
  void read(const Cells<Bits>& cells, Index span, Index end) {
    const Words raised = Cell<Bits>::table(kTopLevel), plain = Cell<Bits>::table(0);
    for (Index at = 0; at < kSpan; at += kCell) {
      const Cell<Bits> cell = cells.cell_of(span + at);
      const Cell<Bits> later = span + kSpan < end ? cells.cell_of(span + kSpan + at) : cell;
      for (Index t = 0; t < cell.tiles; ++t) {
        UNROLLED for (Index i = 0; i < 2 * Cell<Bits>::kTile; i += 64)
            __builtin_prefetch(later.tile(0, 2 * t) + i, 0, 2);
        Cell<Bits>::widen(cell.tile(0, t), raised, keys + t * kCellWidth * kSpan + 4 * at, 8 * kSpan, 4 * kSpan);
        Cell<Bits>::widen(cell.tile(1, t), plain, values + at * width + 4 * kCellWidth * t, 4 * width, 64);
      }
      __builtin_prefetch(later.scales(0), 0, 2);
      UNROLLED for (int side = 0; side < 2; ++side) widen_run(cell.scales(side), kCell, scales[side] + at);
    }
  }

  void attend(const Queries& q, Index span) const {
    const auto from = [&](Index row) { return greater<Index>(!span, q.oldest(q.a.window ? row / q.group : 0) - span); };
    Index rows = q.rows;
    while (rows && from(rows - 1) >= kSpan) rows -= q.group;
    multiply_bytes<false>(queries, keys, width, kSpan, 0, rows, [&](Index r, Index at, Ints sums) {
      store(q.scores + r * kSpan + at, to_floats(sums - rounded[r].raised) * load(scales[0] + at) * rounded[r].step);
    });
    for (Index r = 0; r < rows; ++r) q.weigh(r, from(r), kSpan);
    for (Index r = 0; r < rows; ++r) {
      float* own = q.scores + r * kSpan;
      for (Index at = 0; at < kSpan; at += kLanes) store(own + at, load(own + at) * load(scales[1] + at));
      for (Index at = 0, first = from(r); at < first; ++at) own[at] = 0;  // whatever their scales
      const Rounder rounder(own, kSpan, kTopWeight);
      rounder.round<Chars>(own, kSpan, weights + r * kSpan, kSpan), steps[r] = rounder.scale;
    }
    multiply_bytes<true>(weights, values, kSpan, width, 0, rows, [&](Index r, Index d, Ints sums) {
      float* own = q.sums + r * q.width + d;
      store(own, multiply_add(to_floats(sums), splat(steps[r]), load(own)));
    });
  }
};

// Turns one head of a token's qkv.
inline void turn(const PackedAttention& p, Index token, Index head, float* turned, float* spare) {
  const Attention& a = p.recent;
  const Index width = a.head_dim, at = (token * (a.heads + 2 * a.kv_heads) + head) * width, side = a.kv_heads * width;
  const float* x = a.qkv + at;
  float* to = turned + at;
  if (head < a.heads) {
    const float* inverses = p.balance + 2 * side + head / (a.heads / a.kv_heads) * width;
    for (Index d = 0; d < width; d += kLanes) store(to + d, unfused(load(x + d) * load(inverses + d)));
    return hadamard(to, spare, width);
  }
  if (head < a.heads + a.kv_heads) {
    const float* centre = p.balance + (head - a.heads) * width;
    for (Index d = 0; d < width; d += kLanes)
      store(to + d, unfused((load(x + d) - load(centre + d)) * load(centre + side + d)));
  } else {
    memcpy(to, x, bytes<float>(width));
  }
  hadamard(to, spare, width);
  for (Index d = 0; d < width; d += kLanes) store(to + d, load(to + d) * (1.f / (width & -width)));
}

template <class T>
void packed_attention_over(const PackedAttention& p) {
  Attention a = p.recent;
  const Index tokens = a.starts[a.sequences], group = a.heads / a.kv_heads, width = a.head_dim;
  const Index floats = tokens * (a.heads + 2 * a.kv_heads) * width;
  auto* turned = static_cast<float*>(scratch(Use::call, bytes<float>(floats) + bytes<Run>(tokens)));
  a.qkv = turned;

  // All writes come first, as in attention.h. Rounding a value is many times the work of copying it.
  each_row(a.sequences * a.kv_heads, 32 * width * pieces(tokens, a.sequences), [&](Index i) {
    const History<T> recent{a, i / a.kv_heads, i % a.kv_heads};
    const Index key = a.heads + recent.head, value = key + a.kv_heads;
    void* spare = scratch(Use::task, bytes<float>(width));
    for (Index token = a.starts[recent.sequence]; token < a.starts[recent.sequence + 1]; ++token) {
      for (Index head = 0; head < group + 2; ++head)
        turn(p, token,
             head == group  ? key
             : head > group ? value
                            : recent.head * group + head,
             turned, static_cast<float*>(spare));
      with_cells(p, recent.sequence, recent.head, [&](const auto& cells) {
        cells.append(position_of(a, recent.sequence, token), input(a, token, key), input(a, token, value),
                     static_cast<int32_t*>(spare));
      });
    }
    recent.append();
  });

  auto* runs = reinterpret_cast<Run*>(turned + floats);
  Index count = 0;
  for (Index s = 0; s < a.sequences; ++s)
    for (Index end = a.starts[s + 1], size; end > a.starts[s]; end -= size) {  // no run crosses the edge of a block
      size = lesser(position_of(a, s, end - 1) % kQueryTokens + 1, end - a.starts[s]);
      runs[count++] = {s, end - size, size};
    }
  parallel(count * a.kv_heads, [&](Index i) {
    const Run& run = runs[i / a.kv_heads];
    const Index head = i % a.kv_heads;
    const History<T> recent{a, run.sequence, head};
    Queries q{a, run, head * group, group};
    Reader reader(q.rows, width, q.begin(Reader::size(q.rows, width)));
    const Index block = q.position / kSpan * kSpan;
    if (block && !q.oldest(0)) q.attend(recent, 0, 1);
    for (Index row = 0; row < q.rows; ++row) reader.round_query(row, q.queries + row * q.width);
    for (Index span = q.oldest(0) / kSpan * kSpan; span < block; span += kSpan) {
      with_cells(p, run.sequence, head, [&](const auto& cells) { reader.read(cells, span, block); });
      reader.attend(q, span);
    }
    q.attend(recent, block, q.position + run.count);
    for (Index row = 0; row < q.rows; ++row) hadamard(q.finish(row), q.keys, width);
  });
}

inline void packed_attention(const PackedAttention& p) {
  if (p.recent.starts[p.recent.sequences] == 0) return;
  if (p.recent.type == Type::f32) return packed_attention_over<float>(p);
  if (p.recent.type == Type::bf16) return packed_attention_over<Bf16>(p);
  packed_attention_over<F16>(p);
}
