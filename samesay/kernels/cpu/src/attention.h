// Ragged paged attention with online softmax.
//
// Every token's keys and values go into its page first, and are read back from there. The softmax
// advances in spans of kSpan positions counted from the start of the sequence. So a query meets
// the same numbers in the same order in prefill and in decode, at any page size.
//
// A latent is both key and value, and is stored as values are. So for its scores it is the queries
// that are transposed, one to a lane.
#pragma once

constexpr Index kSpan = kStrip;
constexpr Index kQueryTokens = 32;      // tokens of one sequence that share a pass over its keys
constexpr Index kLatentHeads = kPanel;  // that share a pass over a latent, with as many tokens as make kStrip rows

template <class T>
constexpr bool kScaled = sizeof(T) == 1;

template <class T>
INLINE void store_head(const float* x, Index count, T* to, Index stride) {
  T run[kStrip];  // narrowed side by side, which the compiler can do in vectors
  for (Index first = 0; first < count; first += kStrip) {
    const Index size = lesser(kStrip, count - first);
    for (Index d = 0; d < size; ++d) narrow(x[first + d], run + d);
    for (Index d = 0; d < size; ++d) to[(first + d) * stride] = run[d];
  }
}

// As kernels/int8.py rounds: the scale goes up to the next bf16, and follows the values.
INLINE void store_head(const float* x, Index count, int8_t* to, Index stride) {
  const float exact = peak_magnitude(x, count) * (1.f / 127);
  const Bf16 scale{
      static_cast<uint16_t>(__builtin_isfinite(exact) ? (bits_as<uint32_t>(exact) + 0xffff) >> 16 : 0x7fc0)};
  const double step = widen(scale) > 0 ? widen(scale) : 1;  // in floats, a quotient could round to a tie
  for (Index d = 0; d < count; ++d) to[d * stride] = bits_as<int64_t>(x[d] / step + kWideRounder);
  to[count * stride] = scale.bits, to[(count + 1) * stride] = scale.bits >> 8;
}

INLINE float scale_at(const int8_t* bytes, Index stride) {
  return widen(Bf16{static_cast<uint16_t>(uint8_t(bytes[0]) | uint8_t(bytes[stride]) << 8)});
}

INLINE Index position_of(const Attention& a, Index sequence, Index token) {
  return a.lengths[sequence] - (a.starts[sequence + 1] - token);
}

INLINE const float* input(const Attention& a, Index token, Index head) {
  return a.qkv + (token * (a.heads + (a.latent ? 1 : 2) * a.kv_heads) + head) * a.head_dim;
}

// The keys and values of one head of one sequence.
template <class T>
struct History {
  const Attention& a;
  Index sequence, head;

  Index sides() const { return a.latent ? 1 : 2; }
  Index stored_width() const { return a.head_dim + 2 * kScaled<T>; }
  Index slab() const { return stored_width() * a.page_size; }

  T* page_of(Index position) const {
    const Index page = a.page_table[sequence * a.table_width + position / a.page_size];
    return static_cast<T*>(a.pages) + (page * a.kv_heads + head) * sides() * slab();
  }

  void append() const {
    for (Index token = a.starts[sequence]; token < a.starts[sequence + 1]; ++token) {
      const Index position = position_of(a, sequence, token), slot = position % a.page_size;
      T* page = page_of(position);
      if (a.latent) {
        store_head(input(a, token, a.heads), a.head_dim, page + slot * a.head_dim, 1);
        continue;
      }
      const float *key = input(a, token, a.heads + head), *value = input(a, token, a.heads + a.kv_heads + head);
      store_head(key, a.head_dim, page + slot, a.page_size);
      store_head(value, a.head_dim, page + slab() + slot * stored_width(), 1);
    }
  }

  // Whether its keys are whole panels and its values whole strips, so that the tiles can read them where they lie.
  bool is_tiled() const { return !kScaled<T> && !a.latent && a.page_size % kPanel == 0 && a.head_dim % kStrip == 0; }

  // Adds to the scores of the span at `first`. Those from `end` on mean nothing.
  void score(Index first, Index end, const float* queries, float* scores, Index first_row, Index last_row) const {
    const auto keys = [&](Index position) {
      position = lesser(position, (end - 1) / kPanel * kPanel);
      return page_of(position) + position % a.page_size;
    };
    for (Index at = first; at < lesser(end, first + kSpan); at += 2 * kPanel) {
      const T* w = keys(at);
      const T* next = keys(at + kSpan);
      Strip<T> s{queries, a.head_dim, w, a.page_size, keys(at + kPanel) - w, scores + at - first, kSpan, a.head_dim};
      s.ahead = {next, bytes<T>(keys(at + kSpan + kPanel) - next), bytes<T>(Ahead::kDepths * a.page_size)};
      multiply<2>(s, first_row, last_row);
    }
  }

  // Adds the values at from..to-1, whose weights start at `weights`.
  void weigh(Index from, Index to, Index end, const float* weights, float* sums, Index first_row,
             Index last_row) const {
    const auto values = [&](Index position) {
      return page_of(position) + slab() + position % a.page_size * a.head_dim;
    };
    for (Index at = from, run; at < to; at += run) {
      run = lesser(a.page_size - at % a.page_size, to - at);
      const T *w = values(at), *next = at + kSpan < end ? values(at + kSpan) : w;
      for (Index d = 0; d < a.head_dim; d += kStrip) {
        Strip<T> s{weights + at - from, kSpan, w + d, a.head_dim, kPanel, sums + d, a.head_dim, run};
        s.ahead = {next + d, bytes<T>(kPanel), bytes<T>(Ahead::kDepths * a.head_dim)};
        multiply(s, first_row, last_row);
      }
    }
  }

  // Fills keys[head_dim][kSpan] and values[kSpan][width] from positions first..end-1 or a few more.
  void read_span(Index first, Index end, float* keys, float* values, Index width) const {
    const Index head_dim = a.head_dim, page_size = a.page_size, row = stored_width();
    alignas(64) float key_scales[kSpan] = {};
    for (Index at = 0; at < kSpan && first + at < end;) {
      const Index slot = (first + at) % page_size, run = lesser(page_size - slot, kSpan - at);
      const T* page = page_of(first + at);
      const T* later = (first + at + kSpan < end ? page_of(first + at + kSpan) : page) + slot * row;
      const T* stored = page + slab() + slot * row;
      for (Index d = 0; d < head_dim; ++d) {
        __builtin_prefetch(later + d * run, 0, 2);
        __builtin_prefetch(later + slab() + d * run, 0, 2);
        widen_run(page + d * page_size + slot, run, keys + d * kSpan + at);
      }
      for (Index i = 0; i < run; ++i) {
        float* value = values + (at + i) * width;
        widen_run(stored + i * row, head_dim, value);
        if constexpr (kScaled<T>) {
          key_scales[at + i] = scale_at(page + head_dim * page_size + slot + i, page_size);
          const float scale = scale_at(stored + i * row + head_dim, 1);
          for (Index d = 0; d < head_dim; d += kLanes) store(value + d, load(value + d) * scale);
        }
      }
      at += run;
    }
    if constexpr (kScaled<T>)
      for (Index i = 0; i < head_dim * kSpan; i += kLanes)
        store(keys + i, load(keys + i) * load(key_scales + i % kSpan));
  }

  // Fills latents[kSpan][width] from positions first..end-1.
  void read_latents(Index first, Index end, float* latents, Index width) const {
    const auto slot = [&](Index position) { return page_of(position) + position % a.page_size * a.head_dim; };
    for (Index at = first; at < lesser(end, first + kSpan); ++at) {
      const T* later = slot(lesser(at + kSpan, end - 1));
      for (Index d = 0; d < a.head_dim; d += 64 / sizeof(T)) __builtin_prefetch(later + d, 0, 2);
      widen_run(slot(at), a.head_dim, latents + (at - first) * width);
    }
  }
};

// Fills scores[rows][kSpan] for `count` latents, from queries[depth][rows rounded up to kPanel].
inline void score_latents(const float* latents, Index width, Index count, const float* queries, Index depth, Index rows,
                          float* scores) {
  const Index columns = round_up(rows, kPanel);
  alignas(64) float turned[kSpan * kStrip];
  memset(turned, 0, count * columns * sizeof(float));
  const auto from = [&](Index column) {
    return Strip<float>{latents, width, queries + column, columns, kPanel, turned + column, columns, depth};
  };
  if (columns == kStrip)
    multiply(from(0), 0, count);
  else
    for (Index column = 0; column < columns; column += kPanel) multiply<1>(from(column), 0, count);
  for (Index r = 0; r < rows; ++r)
    for (Index i = 0; i < count; ++i) scores[r * kSpan + i] = turned[i * columns + r];
}

struct OnlineSoftmax {
  PartialSums mass;
  float peak = -kInfinity;

  // As if it had seen one key, with this score and a value of zero.
  static OnlineSoftmax from_sink(float sink) {
    OnlineSoftmax softmax;
    softmax.mass.parts[0][0] = 1, softmax.peak = sink;
    return softmax;
  }

  // Turns scores from..to-1 into weights, and rescales what was summed under an older peak.
  INLINE void advance(float* scores, Index from, Index to, float* sums, Index width) {
    for (Index i = 0; i < from; ++i) scores[i] = -kInfinity;
    for (Index i = to; i < kSpan; ++i) scores[i] = -kInfinity;
    const float before = peak;
    peak = greater(peak, greatest(scores, kSpan));
    if (peak != before) {
      const Floats shrink = exp_of_negative(splat(before - peak));
      for (Floats& part : mass.parts) part *= shrink;
      for (Index d = 0; d < width; d += kLanes) store(sums + d, load(sums + d) * shrink);
    }
    mass.add(kSpan, [&, top = peak](Index i) {
      const Floats weights = exp_of_negative(load(scores + i) - top);
      store(scores + i, weights);
      return weights;
    });
  }
};

// Neighbouring tokens of one sequence.
struct Run {
  Index sequence, first, count;
};

// The queries of a run's tokens for `group` neighbouring heads that share a history, a row for each, and what they have
// gathered so far.
struct Queries {
  const Attention& a;
  const Run run;
  const Index first_head, group;

  const Index tokens = run.count, rows = tokens * group, width = round_up(a.head_dim, kStrip);
  const Index position = position_of(a, run.sequence, run.first);
  const Index value_dim = a.latent ? a.latent : a.head_dim, value_width = round_up(value_dim, kStrip);
  float *keys = nullptr, *values = nullptr, *queries = nullptr, *sums = nullptr, *scores = nullptr;
  OnlineSoftmax* softmax = nullptr;

  // It returns so many more bytes of the thread's memory.
  void* begin(Index more = 0) {
    const Index columns = round_up(rows, kPanel), floats = 2 * (kSpan + rows) * width + rows * kSpan;
    const Index own = round_up(bytes<float>(floats) + bytes<OnlineSoftmax>(rows), 64);
    keys = static_cast<float*>(scratch(Use::task, own + more));
    values = keys + kSpan * width, queries = values + kSpan * width;
    sums = queries + rows * width, scores = sums + rows * width;
    softmax = reinterpret_cast<OnlineSoftmax*>(keys + floats);

    memset(sums, 0, rows * width * sizeof(float));
    if (a.latent) memset(queries = keys, 0, a.head_dim * columns * sizeof(float));  // no keys need that room
    for (Index r = 0; r < rows; ++r) {
      const float* query = input(a, run.first + r / group, first_head + r % group);
      if (a.latent)
        for (Index d = 0; d < a.head_dim; ++d) queries[d * columns + r] = query[d] * a.scale;
      else
        for (Index d = 0; d < a.head_dim; ++d) queries[r * width + d] = query[d] * a.scale;
      softmax[r] = a.sinks ? OnlineSoftmax::from_sink(a.sinks[first_head + r % group]) : OnlineSoftmax{};
    }
    return reinterpret_cast<char*>(keys) + own;
  }

  Index oldest(Index token) const { return a.window ? greater<Index>(0, position + token + 1 - a.window) : 0; }

  // Takes the scores from..to-1 of a span into a row's softmax, which leaves their weights in their place.
  INLINE void weigh(Index row, Index from, Index to) const {
    if (a.cap)
      for (float* at = scores + row * kSpan; at < scores + (row + 1) * kSpan; at += kLanes)
        store(at, soft_cap(load(at), a.cap));
    softmax[row].advance(scores + row * kSpan, from, to, sums + row * width, value_width);
  }

  // Attends to the span that starts at `span`, as far as each token sees and short of `end`.
  template <class T>
  void attend(const History<T>& history, Index span, Index end) const {
    // A few rows wait on memory, and read the pages as they are. Many repay a copy in floats. The bits are the same.
    const bool in_place = history.is_tiled() && rows <= 3 * kTileRows;
    const auto from = [&](Index token) { return greater<Index>(0, oldest(token) - span); };
    const auto to = [&](Index token) { return lesser(kSpan, lesser(end, position + token + 1) - span); };
    const Index first = greater<Index>(0, span - position), shared = from(tokens - 1) ? 0 : to(first);
    const auto add_values = [&](Index first_row, Index last_row, Index from, Index to) {
      if constexpr (!kScaled<T>)
        if (in_place) return history.weigh(span + from, span + to, end, scores + from, sums, first_row, last_row);
      for (Index d = 0; d < value_width; d += kStrip)
        multiply(
            Strip<float>{scores + from, kSpan, values + from * width + d, width, kPanel, sums + d, width, to - from},
            first_row, last_row);
    };
    memset(scores, 0, rows * kSpan * sizeof(float));
    if (a.latent) {
      history.read_latents(span, end, values, width);
      score_latents(values, width, lesser(kSpan, end - span), queries, a.head_dim, rows, scores);
    } else if (!in_place) {
      history.read_span(span, end, keys, values, width);
      multiply(Strip<float>{queries, width, keys, kSpan, kPanel, scores, kSpan, a.head_dim}, first * group, rows);
    } else if constexpr (!kScaled<T>) {
      history.score(span, end, queries, scores, first * group, rows);
    }
    for (Index token = first; token < tokens && from(token) < to(token); ++token)
      for (Index r = token * group; r < (token + 1) * group; ++r) weigh(r, from(token), to(token));
    // A value that a token cannot see is left out, not weighted by zero: it may be NaN.
    if (shared) add_values(first * group, rows, 0, shared);
    for (Index token = first; token < tokens; ++token)
      if (const Index start = greater(shared, from(token)); start < to(token))
        add_values(token * group, (token + 1) * group, start, to(token));
  }

  // Writes a row's result, and returns where.
  float* finish(Index row) const {
    float* out = a.out + ((run.first + row / group) * a.heads + first_head + row % group) * value_dim;
    const float mass = softmax[row].mass.total();
    for (Index d = 0; d < value_dim; ++d) out[d] = sums[row * width + d] / mass;
    return out;
  }
};

template <class T>
void attention_over(const Attention& a) {
  // All writes come first: a sequence may read pages that another fills in this same step.
  const Index tokens = a.starts[a.sequences];
  each_row(a.sequences * a.kv_heads, 2 * a.head_dim * pieces(tokens, a.sequences), [&](Index i) {
    History<T>{a, i / a.kv_heads, i % a.kv_heads}.append();
  });

  auto* runs = static_cast<Run*>(scratch(Use::call, bytes<Run>(tokens)));
  const Index group = a.latent ? lesser(a.heads, kLatentHeads) : a.heads / a.kv_heads, groups = pieces(a.heads, group);
  const Index together = a.latent ? kStrip / group : kQueryTokens;
  Index count = 0;
  for (Index s = 0; s < a.sequences; ++s)
    for (Index end = a.starts[s + 1]; end > a.starts[s]; end -= together) {
      const Index size = lesser(together, end - a.starts[s]);
      runs[count++] = {s, end - size, size};
    }
  parallel(count * groups, [&](Index i) {
    const Run& run = runs[i / groups];
    const Index first_head = i % groups * group;
    const History<T> history{a, run.sequence, a.latent ? 0 : i % groups};
    Queries queries{a, run, first_head, lesser(group, a.heads - first_head)};
    queries.begin();
    const Index end = queries.position + run.count;
    for (Index span = queries.oldest(0) / kSpan * kSpan; span < end; span += kSpan) queries.attend(history, span, end);
    for (Index row = 0; row < queries.rows; ++row) queries.finish(row);
  });
}

inline void attention(const Attention& a) {
  if (a.starts[a.sequences] == 0) return;
  if (a.type == Type::f32) return attention_over<float>(a);
  if (a.type == Type::bf16) return attention_over<Bf16>(a);
  if (a.type == Type::f16) return attention_over<F16>(a);
  attention_over<int8_t>(a);
}
