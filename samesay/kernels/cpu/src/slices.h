// How a matmul is cut up. A task is a band of rows by a strip of columns. It goes down the strip in slices that stay in
// the first-level cache for all its rows, and fetches each slice while it multiplies the one before.
#pragma once

// A band's weights are read and widened once, so it is as tall as leaves each thread several tasks.
constexpr Index kShortBand = 16 * kTileRows, kBand = 3 * kShortBand, kTasksEach = 8;
constexpr Index kSpareRows = 16;  // of inputs, past the last, which AMX's tiles may read

struct Slice {
  Index column, first, depth;
};

// Weights, scales or offsets, in panels. Each column has a T for every `Per` of its depth, or else for every `group`.
template <class T, Index Per = 0>
struct Stored {
  const T* values;
  uint32_t group;
  Index panel_stride;

  Stored(const void* values, Index depth, Index group = Per)
      : values(static_cast<const T*>(values)), group(group), panel_stride(per(depth) * kPanel) {}

  // By a constant, or else in 32 bits: every slice needs several, and older processors divide 64 bits very slowly.
  Index per(uint32_t count) const { return count / (Per ? uint32_t{Per} : group); }

  const T* at(const Slice& s) const { return values + s.column / kPanel * panel_stride + per(s.first) * kPanel; }
  Ahead ahead(const Slice& s) const { return {at(s), bytes<T>(panel_stride), bytes<T>(per(Ahead::kDepths * kPanel))}; }

  // For those that are too few to be worth spreading over a tile's loop.
  INLINE void fetch(const Slice& s) const {
    const T *first = at(s), *last = first + (per(s.depth - 1) + 1) * kPanel;
    for (const T* line = first; line < last; line += 64 / sizeof(T))
      UNROLLED for (int p = 0; p < kStripPanels; ++p) __builtin_prefetch(line + p * panel_stride);
  }
};

// Room for the rows of x, slice by slice, so that a task reads them in order.
template <class X>
struct Inputs {
  Index rows, depth;
  X* values;
  float* scales;  // one a row, for those who need it

  Inputs(Index rows, Index depth) : rows(rows), depth(depth) {
    const Index count = (pieces(depth, kSlice<X>) * rows + kSpareRows) * kSliceRow<X>;
    values = static_cast<X*>(scratch(Use::call, bytes<X>(count) + bytes<float>(rows)));
    scales = reinterpret_cast<float*>(values + count);
  }

  X* at(Index row, Index first) const { return values + (first / kSlice<X> * rows + row) * kSliceRow<X>; }
  Slice slice(Index column, Index first) const { return {column, first, lesser(kSlice<X>, depth - first)}; }
};

// Calls add(inputs, rows, slice, next_slice, sums) all the way down each task's strip, and writes out the sums, times
// their `row_scales` if there are any.
template <class X, class Add>
void each_slice(const Matmul& m, const Inputs<X>& x, const float* row_scales, const Add& add) {
  const Index strips = pieces(m.columns, kStrip), wanted = pieces(kTasksEach * thread_count(), strips);
  const Index bands = greater(pieces(m.rows, kBand), lesser(wanted, pieces(m.rows, kShortBand)));
  parallel(bands * strips, [&](Index task) {
    const Index band = task / strips, column = task % strips * kStrip, next_column = (task + 1) % strips * kStrip;
    const Index first = m.rows * band / bands, rows = m.rows * (band + 1) / bands - first;
    alignas(64) float sums[kBand * kStrip];
    memset(sums, 0, rows * kStrip * sizeof(float));
    for (Index at = 0; at < x.depth; at += kSlice<X>) {
      const Slice next = at + kSlice<X> < x.depth ? x.slice(column, at + kSlice<X>) : x.slice(next_column, 0);
      add(x.at(first, at), rows, x.slice(column, at), next, sums);
    }

    const Index width = lesser(kStrip, m.columns - column);
    for (Index r = 0; r < rows; ++r) {
      const Index at = (first + r) * m.columns + column;
      for (Index c = 0; c < width; c += kLanes) {
        Floats y = load(sums + r * kStrip + c);
        if (row_scales) y *= row_scales[first + r];
        if (m.residual) y += load_up_to(m.residual + at + c, width - c);
        store_up_to(m.out + at + c, width - c, y);
      }
    }
  });
}
