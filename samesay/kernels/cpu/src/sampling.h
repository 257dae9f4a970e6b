// Drawing a token, and logprobs. One thread handles a row; thresholds come from bisection, so
// nothing is sorted. kernels/interface.py defines the results.
#pragma once

// The first word of Threefry-2x32 on the counter (0, id), which is jax.random.fold_in(key, id).
INLINE Words noise_bits(const uint32_t* key, Words ids) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  Words a = Words{} + schedule[0], b = ids + schedule[1];
  UNROLLED for (int round = 0; round < 20; ++round) {
    const int turn = kRotations[round % 8], injection = round / 4 + 1;
    a += b;
    b = (b << turn | b >> (32 - turn)) ^ a;
    if (round % 4 == 3) a += schedule[injection % 3], b += schedule[(injection + 1) % 3] + injection;
  }
  return a;
}

// The greatest float in low..high that passes a test which all smaller ones pass too.
template <class Test>
float last_passing(float low, float high, const Test& passes) {
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };  // to rank and back
  int64_t good = flip(bits_as<int32_t>(low)), bad = int64_t{flip(bits_as<int32_t>(high))} + 1;
  while (bad - good > 1) {
    const int64_t middle = good + (bad - good) / 2;
    (passes(bits_as<float>(flip(middle))) ? good : bad) = middle;
  }
  return bits_as<float>(flip(good));
}

inline float kth_greatest(const float* x, Index count, Index k, float peak) {
  return last_passing(-kInfinity, peak, [&](float floor) {
    Ints reached = {};
    for (Index i = 0; i < count; i += kLanes) reached -= load_up_to(x + i, count - i, -kInfinity) >= floor;
    Index total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += reached[lane];
    return total >= k;
  });
}

inline float mass_from(const float* weights, Index count, float least) {
  return sum_of(count, [&](Index i) {
    const Floats w = load_up_to(weights + i, count - i);
    return w >= least ? w : Floats{};
  });
}

inline float log_mass_of(const float* logits, Index n, float peak) {
  return log_of(sum_of(n, [&](Index i) { return exp_of_negative(load_up_to(logits + i, n - i, -kInfinity) - peak); }));
}

// The tokens whose weight is at least some bound, in order of id.
struct Candidates {
  float* weights;
  uint32_t* ids;
  Index count = 0;

  void gather(const float* all, Index vocabulary, float least) {
    Index n = 0;
    for (Index first = 0; first < vocabulary; first += kLanes) {
      if (!any(load_up_to(all + first, vocabulary - first) >= least)) continue;
      for (Index i = first; i < lesser(vocabulary, first + kLanes); ++i) {
        weights[n] = all[i], ids[n] = i;
        n += all[i] >= least;
      }
    }
    count = n;
  }
};

// Gumbel-max as a race: argmax of log(weight) - log(wait) is argmax of weight / wait, where the
// wait is exponential. A wait is never shorter than its uniform, which rules out most tokens
// before any logarithm is taken.
inline int32_t race(const Candidates& c, float least, const uint32_t* key) {
  double best = 0;
  int32_t winner = 0;
  for (Index i = 0; i < c.count; i += kLanes) {
    const Floats bits = __builtin_convertvector(noise_bits(key, read<Words>(c.ids + i)), Floats);
    const Floats uniform = lesser((bits + 0.5f) * 0x1p-32f, splat(1 - 0x1p-24f));
    const float nearly_best = best * (1 - 0x1p-20);  // so that rounding to floats rules out no winner
    if (!any(load_up_to(c.weights + i, c.count - i) >= greater(uniform * nearly_best, splat(least)))) continue;
    for (Index lane = 0; lane < lesser<Index>(kLanes, c.count - i); ++lane) {
      const double weight = c.weights[i + lane];
      if (weight <= best * uniform[lane] || weight < least) continue;
      const double speed = weight / -log_of(1 - double{uniform[lane]});
      if (speed > best) best = speed, winner = c.ids[i + lane];
    }
  }
  return winner;
}

// Zeroes all weights but those whose surprise is nearest the entropy, which is to say whose scaled
// logit is nearest their mean, and returns the mass that is left. `near` starts as those logits.
inline float keep_typical(const Candidates& c, float* near, float typical_p) {
  const auto weights = [&](Index i) { return load_up_to(c.weights + i, c.count - i); };
  const auto nearness = [&](Index i) { return load_up_to(near + i, c.count - i); };
  const float mass = sum_of(c.count, weights);
  const float mean = sum_of(c.count, [&](Index i) { return weights(i) * nearness(i); }) / mass;
  for (Index i = 0; i < c.count; ++i) near[i] = -__builtin_fabsf(near[i] - mean);
  const auto mass_within = [&](float least) {
    return sum_of(c.count, [&](Index i) { return nearness(i) >= least ? weights(i) : Floats{}; });
  };
  const float share = greater(typical_p * mass, 0x1p-126f);
  const float least = last_passing(-kInfinity, 0, [&](float x) { return mass_within(x) >= share; });
  for (Index i = 0; i < c.count; ++i) c.weights[i] = near[i] >= least ? c.weights[i] : 0;
  return mass_within(least);
}

inline void draw_row(const Draw& d, Index r) {
  const Index n = d.vocabulary, padded = round_up(n, kPanel);
  const float* logits = d.logits + r * n;
  const float peak = greatest(logits, n), temperature = d.temperature[r];
  if (!(temperature > 0) || !__builtin_isfinite(peak)) {
    Index token = 0;
    while (token < n - 1 && logits[token] != peak) ++token;
    d.tokens[r] = token, d.logprobs[r] = 0;
    return;
  }

  auto* weights = static_cast<float*>(scratch(Use::task, 3 * padded * sizeof(float)));
  Candidates candidates{weights + padded, reinterpret_cast<uint32_t*>(weights + 2 * padded)};
  const float floor = d.top_k[r] > 0 && d.top_k[r] < n ? kth_greatest(logits, n, d.top_k[r], peak) : -kInfinity;
  const float total = sum_of(n, [&](Index i) {
    const Floats x = load_up_to(logits + i, n - i, -kInfinity);
    const Floats w = x >= floor ? exp_of_negative((x - peak) / temperature) : Floats{};
    store(weights + i, w);
    return w;
  });

  // Tokens lighter than this cannot add up to the share that top-p leaves out.
  const float negligible = (1 - d.top_p[r]) * total / n;
  float least = greater(greater(0x1p-126f, negligible), d.min_p[r]);
  least = lesser(greater(least, d.floor[r] * total), 1.f);
  candidates.gather(weights, n, least);
  if (d.top_p[r] < 1) {
    const float share = d.top_p[r] * total;
    least =
        last_passing(least, 1, [&](float w) { return mass_from(candidates.weights, candidates.count, w) >= share; });
  }
  float mass = mass_from(weights, n, least);
  if (d.typical_p[r] < 1) {
    candidates.gather(weights, n, least);
    for (Index i = 0; i < candidates.count; ++i) weights[i] = (logits[candidates.ids[i]] - peak) / temperature;
    mass = keep_typical(candidates, weights, d.typical_p[r]);
  }
  const int32_t token = race(candidates, least, d.keys + 2 * r);
  d.tokens[r] = token;
  d.logprobs[r] = (logits[token] - peak) / temperature - float(log_of(mass));
}

inline void draw(const Draw& d) {
  parallel(d.rows, [&](Index r) { draw_row(d, r); });
}

inline void logprobs_row(const Logprobs& l, Index r) {
  const Index n = l.vocabulary;
  const float* logits = l.logits + r * n;
  if (!__builtin_isfinite(peak_magnitude(logits, n))) {
    l.chosen[r] = __builtin_nanf("");
    return;
  }
  const float peak = greatest(logits, n), log_mass = log_mass_of(logits, n, peak);
  l.chosen[r] = logits[l.tokens[r]] - peak - log_mass;

  const Index wanted = lesser<Index>(l.wanted[r], lesser(l.capacity, n));
  int32_t* top = l.top_tokens + r * l.capacity;
  float bar = -kInfinity;
  for (Index i = 0; wanted > 0 && i < n; ++i) {
    if (logits[i] <= bar) continue;
    Index at = lesser(i, wanted - 1);
    for (; at > 0 && logits[top[at - 1]] < logits[i]; --at) top[at] = top[at - 1];
    top[at] = i;
    if (i >= wanted - 1) bar = logits[top[wanted - 1]];
  }
  for (Index i = 0; i < wanted; ++i) l.top_logprobs[r * l.capacity + i] = logits[top[i]] - peak - log_mass;
}

inline void logprobs(const Logprobs& l) {
  parallel(l.rows, [&](Index r) { logprobs_row(l, r); });
}
