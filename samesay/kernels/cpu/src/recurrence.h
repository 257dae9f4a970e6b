// The gated delta rule, a token at a time from the last snapshot.
//
// A task has one key head of one sequence, with the value heads that share it. A column of a head's
// matrix never meets another, so a strip of columns stays in the first cache for a page of tokens.
#pragma once

constexpr int kStateVectors = 4;
constexpr Index kStateStrip = kStateVectors * kLanes;

inline float exp_of(float x) { return x > 0 ? 1 / exp_of_negative(splat(-x))[0] : exp_of_negative(splat(x))[0]; }

inline float softplus(float x) { return x != x ? x : greater(x, 0.f) + float(log_of(1.0 + exp_of(x < 0 ? x : -x))); }

struct StripSums {
  Floats parts[kStateVectors] = {};
};

// Decays a strip and writes `change` into it at `key`. On the way it reads it at `query`, and at the `next` key.
template <bool Queried>
INLINE void write_strip(float* strip, Index rows, float kept, const float* key, const StripSums& change,
                        const float* query, const float* next, StripSums& answer, StripSums& recalled) {
  StripSums read_now, read_next;
  for (Index i = 0; i < rows; ++i) UNROLLED for (int v = 0; v < kStateVectors; ++v) {
      float* at = strip + i * kStateStrip + v * kLanes;
      const Floats value = multiply_add(splat(key[i]), change.parts[v], load(at) * kept);
      store(at, value);
      if constexpr (Queried) read_now.parts[v] = multiply_add(value, splat(query[i]), read_now.parts[v]);
      read_next.parts[v] = multiply_add(value, splat(next[i]), read_next.parts[v]);
    }
  answer = read_now, recalled = read_next;
}

struct DeltaTask {
  const DeltaRule& d;
  const Index sequence, head;
  const Index group = d.heads / d.key_heads, strips = pieces(d.value_dim, kStateStrip);
  const Index own = 2 * d.key_dim + group * d.value_dim;  // channels: its queries, keys and values
  const Index channels = 2 * d.key_heads * d.key_dim + d.heads * d.value_dim, width = channels + 2 * d.heads;
  const Index stride = round_up(own + 2 * group, kLanes), tail = d.taps - 1;
  float *matrices = nullptr, *raw = nullptr, *mixed = nullptr, *taps = nullptr;

  // Calls copy(place in a whole row, place in its own, count) for its channels, and perhaps its two logits a head.
  template <class Copy>
  INLINE void each_run(bool logits, const Copy& copy) const {
    const Index keys = d.key_heads * d.key_dim, values = group * d.value_dim;
    copy(head * d.key_dim, 0, d.key_dim);
    copy(keys + head * d.key_dim, d.key_dim, d.key_dim);
    copy(2 * keys + head * values, 2 * d.key_dim, values);
    if (logits) copy(channels + head * group, own, group), copy(channels + d.heads + head * group, own + group, group);
  }
  void gather(const float* whole, float* to, bool logits) const {
    each_run(logits,
             [&](Index far, Index near, Index count) { memcpy(to + near, whole + far, count * sizeof(float)); });
  }
  void scatter(const float* from, float* whole, bool logits) const {
    each_run(logits,
             [&](Index far, Index near, Index count) { memcpy(whole + far, from + near, count * sizeof(float)); });
  }

  float* strip_of(Index member, Index strip) const {
    return matrices + (member * strips + strip) * d.key_dim * kStateStrip;
  }

  // Copies the state between a snapshot and the strips.
  template <bool Saving>
  void exchange(Index page, float* last_inputs) const {
    for (Index member = 0; member < group; ++member) {
      float* stored = d.matrices + (page * d.heads + head * group + member) * d.key_dim * d.value_dim;
      for (Index i = 0; i < d.key_dim; ++i)
        for (Index j = 0; j < strips * kStateStrip; j += kLanes) {
          float* near = strip_of(member, j / kStateStrip) + i * kStateStrip + j % kStateStrip;
          if (!Saving) store(near, load_up_to(stored + i * d.value_dim + j, d.value_dim - j));
          if (Saving && j < d.value_dim) store_up_to(stored + i * d.value_dim + j, d.value_dim - j, load(near));
        }
    }
    for (Index t = 0; t < tail; ++t) {
      float* stored = d.tails + (page * tail + t) * channels;
      Saving ? scatter(last_inputs + t * stride, stored, false) : gather(stored, last_inputs + t * stride, false);
    }
  }

  // Makes a token's query, key and values, and each head's rate of writing and share that is kept.
  void prepare(Index t) const {
    const float* inputs = raw + t * stride;
    float* out = mixed + t * stride;
    for (Index c = 0; c < own; c += kLanes) {
      Floats sum = {};
      for (Index tap = 0; tap < d.taps; ++tap)
        sum = multiply_add(load(inputs + tap * stride + c), load(taps + tap * stride + c), sum);
      store(out + c, sum * sigmoid(sum));
    }
    for (float* x = out; x < out + 2 * d.key_dim; x += d.key_dim) {
      const auto at = [&](Index i) { return load_up_to(x + i, d.key_dim - i); };
      const float unit = 1 / __builtin_sqrtf(sum_of(d.key_dim, [&](Index i) { return at(i) * at(i); }) + 1e-6f);
      const float scale = x == out ? unit / __builtin_sqrtf(d.key_dim) : unit;
      for (Index i = 0; i < d.key_dim; i += kLanes) store_up_to(x + i, d.key_dim - i, at(i) * scale);
    }
    const float* logits = inputs + tail * stride + own;
    for (Index member = 0, h = head * group; member < group; ++member, ++h) {
      out[own + member] = sigmoid(splat(logits[member]))[0];
      out[own + group + member] =
          exp_of(-(exp_of(d.decay_log[h]) * softplus(logits[group + member] + d.decay_bias[h])));
    }
  }

  // Takes a strip through `count` prepared tokens. Those from `logged` on are new, and the first of them is `token`.
  void advance(Index member, Index strip, Index count, Index logged, Index token) const {
    float* state = strip_of(member, strip);
    const Index column = strip * kStateStrip, left = d.value_dim - column;
    StripSums recalled, change, answer;
    for (Index i = 0; i < d.key_dim; ++i)
      UNROLLED for (int v = 0; v < kStateVectors; ++v) recalled.parts[v] =
          multiply_add(load(state + i * kStateStrip + v * kLanes), splat(mixed[d.key_dim + i]), recalled.parts[v]);
    for (Index t = 0; t < count; ++t) {
      const float *query = mixed + t * stride, *key = query + d.key_dim, *next = t + 1 < count ? key + stride : key;
      const float *values = key + d.key_dim + member * d.value_dim + column, kept = query[own + group + member];
      UNROLLED for (int v = 0; v < kStateVectors; ++v) change.parts[v] =
          (load_up_to(values + v * kLanes, left - v * kLanes) - recalled.parts[v] * kept) * query[own + member];
      if (t < logged) {
        write_strip<false>(state, d.key_dim, kept, key, change, query, next, answer, recalled);
        continue;
      }
      write_strip<true>(state, d.key_dim, kept, key, change, query, next, answer, recalled);
      float* out = d.out + ((token + t - logged) * d.heads + head * group + member) * d.value_dim + column;
      for (int v = 0; v < kStateVectors && v * kLanes < left; ++v)
        store_up_to(out + v * kLanes, left - v * kLanes, answer.parts[v]);
    }
  }

  void run() {
    const Index state = group * strips * d.key_dim * kStateStrip, rows = 2 * d.page_size + tail + d.taps;
    matrices = static_cast<float*>(scratch(Use::task, (state + rows * stride) * sizeof(float)));
    taps = matrices + state, raw = taps + d.taps * stride, mixed = raw + (tail + d.page_size) * stride;
    for (Index tap = 0; tap < d.taps; ++tap) gather(d.weights + tap * channels, taps + tap * stride, false);
    if (d.snapshot[sequence] >= 0)
      exchange<false>(d.snapshot[sequence], raw);
    else
      memset(matrices, 0, state * sizeof(float)), memset(raw, 0, tail * stride * sizeof(float));

    Index logged = d.logged[sequence];
    for (Index token = d.starts[sequence], end = d.starts[sequence + 1]; token < end; logged = 0) {
      const Index count = lesser(d.page_size, logged + end - token);
      for (Index t = 0; t < count; ++t) {
        float* own_inputs = raw + (tail + t) * stride;
        gather(t < logged ? d.logs + (d.log[sequence] * d.page_size + t) * width : d.x + (token + t - logged) * width,
               own_inputs, true);
        if (const Index page = t < logged ? -1 : d.pages[token + t - logged]; page >= 0)
          scatter(own_inputs, d.logs + (page * d.page_size + t) * width, true);
        prepare(t);
      }
      for (Index i = 0; i < group * strips; ++i) advance(i / strips, i % strips, count, logged, token);
      token += count - logged;
      if (count == d.page_size && d.pages[token - 1] >= 0) exchange<true>(d.pages[token - 1], raw + count * stride);
      memmove(raw, raw + count * stride, tail * stride * sizeof(float));
    }
  }
};

inline void delta_rule(const DeltaRule& d) {
  Index live = 0;
  while (live < d.sequences && d.starts[live] < d.starts[d.sequences]) ++live;
  parallel(live * d.key_heads, [&](Index i) {
    if (const Index s = i / d.key_heads; d.starts[s] < d.starts[s + 1]) DeltaTask{d, s, i % d.key_heads}.run();
  });
}
