// Choosing each token's experts. One thread handles a row. kernels/interface.py defines the results.
#pragma once

// The lowest index that holds the greatest value.
inline Index first_greatest(const float* x, Index count) {
  Index best = 0;
  for (Index i = 1; i < count; ++i) best = x[i] > x[best] ? i : best;
  return best;
}

// Rules out the experts of all groups but the best. `ratings` has room for one number a group.
inline void keep_best_groups(const Route& t, const float* merits, float* ratings, float* ranks) {
  const Index size = t.experts / t.groups;
  for (Index g = 0; g < t.groups; ++g) {
    const float* own = merits + g * size;
    const Index first = first_greatest(own, size);
    float second = -kInfinity;
    for (Index i = 0; i < size; ++i) second = i != first && own[i] > second ? own[i] : second;
    ratings[g] = own[first] + second;
  }
  for (Index n = 0; n < t.groups_used; ++n) ratings[first_greatest(ratings, t.groups)] = -kInfinity;
  for (Index i = 0; i < t.experts; ++i) ranks[i] = ratings[i / size] == -kInfinity ? ranks[i] : -kInfinity;
}

inline void route_row(const Route& t, Index r) {
  const Index n = t.experts, padded = round_up(n, kPanel);
  const float* logits = t.logits + r * n;
  int32_t* chosen = t.chosen + r * t.used;
  float* shares = t.shares + r * t.used;
  if (!__builtin_isfinite(peak_magnitude(logits, n))) {
    for (Index k = 0; k < t.used; ++k) chosen[k] = k, shares[k] = __builtin_nanf("");
    return;
  }

  auto* scores = static_cast<float*>(scratch(Use::task, 4 * padded * sizeof(float)));
  float *merits = scores + padded, *ranks = merits + padded;
  const float peak = greatest(logits, n), log_mass = t.sigmoid ? 0 : log_mass_of(logits, n, peak);
  for (Index i = 0; i < n; i += kLanes) {
    const Floats x = load_up_to(logits + i, n - i, peak);
    const Floats score = t.sigmoid ? sigmoid(x) : exp_of_negative(x - peak - log_mass);
    const Floats merit = t.bias ? score + load_up_to(t.bias + i, n - i) : score;
    store(scores + i, score), store(merits + i, merit), store(ranks + i, t.bias ? merit : x);
  }
  if (t.groups > 1) keep_best_groups(t, merits, ranks + padded, ranks);

  float total = 0;
  for (Index k = 0; k < t.used; ++k) {
    chosen[k] = first_greatest(ranks, n);
    ranks[chosen[k]] = -kInfinity;
    total += shares[k] = scores[chosen[k]];
  }
  for (Index k = 0; t.normalised && k < t.used; ++k) shares[k] *= 1 / total;
}

inline void route(const Route& t) {
  each_row(t.rows, t.experts * t.used, [&](Index r) { route_row(t, r); });
}
