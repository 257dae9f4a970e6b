// The small operations between matmuls. They are here because XLA may fuse a multiply and an add
// at one batch size and not at another.
#pragma once

inline void rms_norm(const RmsNorm& n) {
  each_row(n.rows, n.width, [&](Index r) {
    const Index width = n.width;
    const float* x = n.x + r * width;
    const float mean = n.centred ? sum_of(width, [&](Index i) { return load_up_to(x + i, width - i); }) / width : 0;
    const auto at = [=](Index i) { return load_up_to(x + i, width - i, mean) - mean; };
    const float squares = sum_of(width, [&](Index i) { return at(i) * at(i); });
    const float scale = 1 / __builtin_sqrtf(squares / width + n.epsilon);
    for (Index i = 0; i < width; i += kLanes)
      store_up_to(n.out + r * width + i, width - i, at(i) * scale * load_up_to(n.weight + i, width - i));
  });
}

inline void rotate(const Rotate& t) {
  const Index half = t.head_dim / 2, width = t.heads * t.head_dim, rotated = t.rotated_heads * t.head_dim;
  each_row(t.rows, width, [&](Index r) {
    const float* x = t.x + r * width;
    float* out = t.out + r * width;
    for (Index i = 0; i < half; i += kLanes) {
      const Index left = half - i;
      const Floats cos = load_up_to(t.cos + r * half + i, left), sin = load_up_to(t.sin + r * half + i, left);
      for (Index at = i; at < rotated; at += t.head_dim) {
        const Floats low = load_up_to(x + at, left), high = load_up_to(x + at + half, left);
        store_up_to(out + at, left, low * cos - high * sin);
        store_up_to(out + at + half, left, high * cos + low * sin);
      }
    }
    memcpy(out + rotated, x + rotated, (width - rotated) * sizeof(float));
  });
}

INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  return (x < 0.f ? small : splat(1)) / (1.f + small);
}

INLINE Floats gelu(Floats x) {
  return x * sigmoid(x * multiply_add(x * x, splat(0.07135481627f), splat(1.59576912161f)));
}

INLINE Floats erf_gelu(Floats x) {
  const Floats square = x * x < 36.f ? x * x : splat(36);
  constexpr float kSeries[] = {3.38086115e-9f,  -2.57693074e-7f, 7.80669507e-6f, -1.09646826e-4f,
                               -6.85926061e-5f, 0.0726709738f,   1.59576797f};
  Floats series = splat(0);
  for (float term : kSeries) series = multiply_add(series, square, splat(term));
  return x * sigmoid(x * series);
}

// `gated` is applied to the values that a gate multiplies.
template <bool Gated, class Function, class Other>
void each_value(const Pointwise& p, const Function& function, const Other& gated) {
  each_row(p.rows, (1 + Gated) * p.width, [&](Index r) {
    const Index width = p.width;
    const float* x = p.x + (1 + Gated) * r * width;
    for (Index i = 0; i < width; i += kLanes) {
      Floats y = function(load_up_to(x + i, width - i));
      if constexpr (Gated) y *= gated(load_up_to(x + width + i, width - i));
      store_up_to(p.out + r * width + i, width - i, y);
    }
  });
}

template <bool Gated, class Function>
void each_value(const Pointwise& p, const Function& function) {
  each_value<Gated>(p, function, [](Floats x) { return x; });
}

// NaN goes through both clamps.
inline void clamped_swiglu(const Pointwise& p) {
  const auto gate = [limit = p.cap, alpha = p.alpha](Floats x) {
    x = lesser(x, splat(limit));
    return x * sigmoid(x * alpha);
  };
  each_value<true>(p, gate,
                   [limit = p.cap](Floats x) { return greater(lesser(x, splat(limit)), splat(-limit)) + 1.f; });
}

inline void pointwise(const Pointwise& p) {
  switch (p.curve) {
    case Curve::swiglu: return each_value<true>(p, [](Floats x) { return x * sigmoid(x); });
    case Curve::geglu: return each_value<true>(p, [](Floats x) { return gelu(x); });
    case Curve::clamped_swiglu: return clamped_swiglu(p);
    case Curve::glu: return each_value<true>(p, [](Floats x) { return sigmoid(x); });
    case Curve::gelu: return each_value<false>(p, [](Floats x) { return gelu(x); });
    case Curve::erf_gelu: return each_value<false>(p, [](Floats x) { return erf_gelu(x); });
    case Curve::soft_cap: return each_value<false>(p, [cap = p.cap](Floats x) { return soft_cap(x, cap); });
  }
}
