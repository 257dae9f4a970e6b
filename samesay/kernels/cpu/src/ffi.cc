// The XLA bindings. They check every shape and index that a kernel will trust, since the pure
// functions take arrays straight from users. Rows from `live` on are padding: they come out zero.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <vector>

#include "api.h"
#include "dispatch.h"
#include "threads.h"

#define REQUIRE(condition, message) \
  if (!(condition)) return ffi::Error::InvalidArgument("samesay: " message)

namespace samesay {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
template <size_t Rank>
using Floats = ffi::Buffer<ffi::F32, Rank>;
template <size_t Rank>
using Ints = ffi::Buffer<ffi::S32, Rank>;
using Bytes = ffi::Buffer<ffi::U8, 3>;
template <class Buffer>
using Out = ffi::Result<Buffer>;

template <class Arguments>
ffi::Error run(int32_t isa, void (*Kernels::*kernel)(const Arguments&), const Arguments& arguments) {
  const Kernels* kernels = kernels_for(isa);
  REQUIRE(kernels, "this processor lacks the instruction set that the program was compiled for");
  (kernels->*kernel)(arguments);
  return ffi::Error::Success();
}

template <class Buffer>
Index dim(const Buffer& buffer, size_t axis) {
  return axis < buffer.dimensions().size() ? buffer.dimensions()[axis] : 0;
}

template <class Buffer>
bool shaped(const Buffer& buffer, std::initializer_list<Index> shape) {
  const auto given = buffer.dimensions();
  return std::equal(given.begin(), given.end(), shape.begin(), shape.end());
}

std::optional<Type> float_type(const Any& buffer) {
  if (buffer.element_type() == ffi::F32) return Type::f32;
  if (buffer.element_type() == ffi::BF16) return Type::bf16;
  if (buffer.element_type() == ffi::F16) return Type::f16;
  return std::nullopt;
}

// Of codes in bytes or in words. Only their offsets tell q4_1 from int4.
std::optional<Type> quantised_type(bool bytes, ffi::DataType scales, Index group) {
  if (scales == ffi::BF16 && group == kGroup) return bytes ? Type::int8 : Type::nf4;
  if (scales == ffi::F32 && group == kGroup && !bytes) return Type::nf4_f32;
  if (scales == ffi::U8 && group == kBlock && !bytes) return Type::mxfp4;
  if (scales == ffi::F16 && !bytes) return Type::int4;
  if (scales == ffi::F16 && group == kBlock) return Type::q8_0;
  return std::nullopt;
}

// Zeroes the rows from `live` on, and returns how many are left to compute.
template <class Buffer>
Index clear_from(Index live, Out<Buffer>& out) {
  const Index all = dim(*out, 0), rows = std::clamp<Index>(live, 0, all);
  if (rows < all) {
    constexpr Index kPiece = 16 << 10;  // on one thread, this could take a tenth of a half-full step
    const Index end = out->size_bytes(), start = end / all * rows;
    parallel((end - start + kPiece - 1) / kPiece, [&](Index piece) {
      const Index at = start + piece * kPiece;
      std::memset(static_cast<char*>(out->untyped_data()) + at, 0, std::min(kPiece, end - at));
    });
  }
  return rows;
}

Index count(const Ints<0>& live) { return *live.typed_data(); }

// Fills in a product's weights: of a matrix, or of the first in a stack, whose arrays have one more axis in front.
// `rest` starts with the scales and then the offsets, in the formats that have them; `next` moves past those.
ffi::Error read_weights(Matmul& m, Index group, bool stacked, const Any& weights, const ffi::RemainingArgs& rest,
                        size_t& next) {
  const Index panels = (m.columns + kStrip - 1) / kStrip * kStripPanels;
  const auto fits = [&](const auto& array, Index steps, Index lanes) {
    return stacked ? shaped(array, {dim(weights, 0), panels, steps, lanes}) : shaped(array, {panels, steps, lanes});
  };
  REQUIRE(m.depth > 0, "the input has no columns");
  m.weights = weights.untyped_data();
  if (const auto type = float_type(weights)) {
    const Index pairs = (m.depth + kQuad - 1) / kQuad * kQuad / 2;
    REQUIRE(type == Type::bf16 ? fits(weights, pairs, 2 * kPanel) : fits(weights, m.depth, kPanel),
            "the weights do not fit the input");
    m.type = *type;
    return ffi::Error::Success();
  }
  const auto scales = rest.get<Any>(next++);
  REQUIRE(scales.has_value() && group > 0 && group % kBlock == 0, "quantised weights need scales for their groups");
  const Index groups = (m.depth + group - 1) / group;
  const bool bytes = weights.element_type() == ffi::S8;
  REQUIRE(bytes ? fits(weights, groups * group / 2, 2 * kPanel)
                : weights.element_type() == ffi::U32 && fits(weights, groups * group / 8, kPanel),
          "the weights do not fit the input");
  const auto type = quantised_type(bytes, scales->element_type(), group);
  REQUIRE(type && fits(*scales, groups, kPanel), "the scales do not fit the weights");
  m.type = *type, m.scales = scales->untyped_data(), m.group = group;
  if (type == Type::int4) {
    const auto offsets = rest.get<Any>(next++);
    REQUIRE(offsets.has_value() && fits(*offsets, groups, kPanel) &&
                (offsets->element_type() == ffi::U8 || offsets->element_type() == ffi::F16),
            "the zero points or minimums do not fit the weights");
    if (offsets->element_type() == ffi::F16) m.type = Type::q4_1;
    m.offsets = offsets->untyped_data();
  }
  return ffi::Error::Success();
}

// Any residual comes last in `rest`.
ffi::Error matmul(int32_t isa, int32_t group, Ints<0> live, Floats<2> x, Any weights, ffi::RemainingArgs rest,
                  Out<Floats<2>> out) {
  Matmul m{x.typed_data(), Type::f32, nullptr, nullptr, nullptr, out->typed_data(), 0, dim(x, 1), dim(*out, 1)};
  size_t next = 0;
  if (auto error = read_weights(m, group, false, weights, rest, next); error.failure()) return error;
  if (next < rest.size()) {
    const auto residual = rest.get<Floats<2>>(next);
    REQUIRE(residual.has_value() && shaped(*residual, {dim(x, 0), m.columns}), "the residual does not fit the product");
    m.residual = residual->typed_data();
  }
  m.rows = clear_from(count(live), out);
  return run(isa, &Kernels::matmul, m);
}

// If an array is left in `rest`, the products are added to that, in place.
ffi::Error grouped_matmul(int32_t isa, int32_t group, Ints<1> starts, Ints<1> chosen, Floats<2> x, Any stack,
                          ffi::RemainingArgs rest, Out<Floats<2>> out) {
  Matmul first{x.typed_data(), Type::f32, nullptr, nullptr, nullptr, out->typed_data(), 0, dim(x, 1), dim(*out, 1)};
  size_t next = 0;
  if (auto error = read_weights(first, group, true, stack, rest, next); error.failure()) return error;
  const Index segments = dim(chosen, 0), matrices = dim(stack, 0);
  const int32_t *start = starts.typed_data(), *which = chosen.typed_data();
  REQUIRE(shaped(starts, {segments + 1}) && start[0] == 0 && std::is_sorted(start, start + segments + 1) &&
              start[segments] <= dim(x, 0),
          "the segments' starts must rise from 0 to at most the number of rows");
  REQUIRE(matrices > 0 && std::all_of(which, which + segments, [&](int32_t m) { return m < matrices; }),
          "a segment names a matrix that is not there");
  const auto part = [&](const Any& array, Index matrix) {
    return static_cast<const char*>(array.untyped_data()) + matrix * (array.size_bytes() / matrices);
  };
  const bool adds = next < rest.size();
  REQUIRE(!adds || rest.get<Any>(next)->untyped_data() == out->untyped_data(), "the sums must be updated in place");
  if (!adds) clear_from(start[segments], out);
  std::vector<Matmul> products;
  for (Index s = 0, end; s < segments; s = end) {
    for (end = s + 1; end < segments && which[end] == which[s];) ++end;  // neighbours that share a matrix read it once
    Matmul m = first;
    m.rows = start[end] - start[s], m.x += start[s] * m.depth, m.out += start[s] * m.columns;
    if (adds) m.residual = m.out;
    if (which[s] < 0 && !adds) std::fill_n(m.out, m.rows * m.columns, 0.f);
    if (which[s] < 0 || !m.rows) continue;
    m.weights = part(stack, which[s]);
    if (m.scales) m.scales = part(*rest.get<Any>(0), which[s]);
    if (m.offsets) m.offsets = part(*rest.get<Any>(1), which[s]);
    products.push_back(m);
  }
  // An adapter's products are too thin to share out one at a time, so with enough of them each thread takes its own.
  if (std::min(first.depth, first.columns) <= kStrip && Index(products.size()) >= thread_count() && kernels_for(isa)) {
    parallel(products.size(), [&](Index i) { kernels_for(isa)->matmul(products[i]); });
    return ffi::Error::Success();
  }
  for (const Matmul& m : products)
    if (auto error = run(isa, &Kernels::matmul, m); error.failure()) return error;
  return ffi::Error::Success();
}

// Whether each sequence that brings tokens has all its pages among the first so many.
bool is_housed(const Attention& a, const int32_t* table, Index pages) {
  for (Index s = 0; s < a.sequences; ++s) {
    const int32_t* row = table + s * a.table_width;
    const Index places = a.starts[s] == a.starts[s + 1] ? 0 : (a.lengths[s] + a.page_size - 1) / a.page_size;
    if (!std::all_of(row, row + places, [&](int32_t page) { return page >= 0 && page < pages; })) return false;
  }
  return true;
}

// Fills in all but how keys are scored. Any sinks are in `rest`.
ffi::Error read_attention(Attention& a, const Floats<3>& qkv, const Any& pages, const Ints<1>& starts,
                          const Ints<1>& lengths, const Ints<2>& table, const ffi::RemainingArgs& rest,
                          Out<Floats<3>>& out) {
  const Index heads = dim(*out, 1), head_dim = dim(qkv, 2), kv_heads = dim(pages, 1);
  const Index latent = dim(*out, 2) < head_dim ? dim(*out, 2) : 0, sides = latent ? 1 : 2;
  const std::optional<Type> type = pages.element_type() == ffi::S8 ? Type::int8
                                   : pages.element_type() == ffi::U16
                                       ? Type::bf16
                                       : float_type(pages);  // as kernels/slots.py stores them
  const Index stored = head_dim + (type == Type::int8 ? 2 : 0), page_size = head_dim ? dim(pages, 3) / stored : 0;
  const Index sequences = dim(lengths, 0), width = dim(table, 1);
  REQUIRE(type && page_size > 0 && kv_heads > 0 && heads > 0 && heads % kv_heads == 0 &&
              shaped(pages, {dim(pages, 0), kv_heads, sides, page_size * stored}) &&
              (!latent || (kv_heads == 1 && type != Type::int8)) && dim(qkv, 1) == heads + sides * kv_heads &&
              dim(*out, 2) == (latent ? latent : head_dim),
          "the cache was not made for this model");
  REQUIRE(shaped(starts, {sequences + 1}) && shaped(table, {sequences, width}),
          "starts, lengths and page_table disagree on the number of sequences");
  const int32_t *start = starts.typed_data(), *length = lengths.typed_data();
  REQUIRE(start[0] == 0 && std::is_sorted(start, start + sequences + 1) && start[sequences] <= dim(qkv, 0),
          "starts must rise from 0 to at most the number of tokens");
  for (Index s = 0; s < sequences; ++s)
    REQUIRE(start[s] == start[s + 1] || (length[s] >= start[s + 1] - start[s] && length[s] <= width * page_size),
            "a sequence's length must cover its new tokens and fit its page table");
  const float* sinks = nullptr;
  if (rest.size()) {
    const auto given = rest.get<Floats<1>>(0);
    REQUIRE(given.has_value() && shaped(*given, {heads}), "there must be one sink for each head");
    sinks = given->typed_data();
  }
  a = Attention{qkv.typed_data(),
                *type,
                pages.untyped_data(),
                start,
                length,
                table.typed_data(),
                out->typed_data(),
                sequences,
                width,
                heads,
                kv_heads,
                head_dim,
                page_size,
                a.scale,
                a.window,
                a.cap,
                sinks,
                latent};
  REQUIRE(is_housed(a, a.page_table, dim(pages, 0)), "the page table names a page outside the cache");
  clear_from(start[sequences], out);
  return ffi::Error::Success();
}

ffi::Error attention(int32_t isa, float scale, int32_t window, float cap, Floats<3> qkv, Any, Ints<1> starts,
                     Ints<1> lengths, Ints<2> table, ffi::RemainingArgs rest, Out<Floats<3>> out, Out<Any> pages) {
  Attention a{};
  a.scale = scale, a.window = window, a.cap = cap;
  if (auto error = read_attention(a, qkv, *pages, starts, lengths, table, rest, out); error.failure()) return error;
  return run(isa, &Kernels::attention, a);
}

ffi::Error packed_attention(int32_t isa, float scale, int32_t window, float cap, int32_t bits, Floats<3> qkv, Any, Any,
                            Ints<1> starts, Ints<1> lengths, Ints<2> table, Ints<2> recent_table, Floats<3> balance,
                            ffi::RemainingArgs rest, Out<Floats<3>> out, Out<Bytes> history, Out<Any> recent) {
  Attention a{};
  a.scale = scale, a.window = window, a.cap = cap;
  if (auto error = read_attention(a, qkv, *recent, starts, lengths, recent_table, rest, out); error.failure())
    return error;
  REQUIRE((bits == 3 || bits == 4) && a.type != Type::int8 && !a.latent && a.head_dim % kCellWidth == 0 &&
              a.page_size % kCell == 0 && shaped(balance, {3, a.kv_heads, a.head_dim}) &&
              shaped(*history, {dim(*history, 0), a.kv_heads, a.page_size * (a.head_dim * bits / 4 + 4)}),
          "the cache was not made for this model");
  REQUIRE(shaped(table, {a.sequences, a.table_width}) && is_housed(a, table.typed_data(), dim(*history, 0)),
          "the page table names a page outside the cache");
  return run(isa, &Kernels::packed_attention,
             PackedAttention{a, history->typed_data(), table.typed_data(), balance.typed_data(), bits});
}

ffi::Error delta_rule(int32_t isa, int32_t key_heads, Floats<2> x, Floats<2> taps, Floats<1> decay_log,
                      Floats<1> decay_bias, Floats<4> matrices, Floats<3> tails, Floats<3> logs, Ints<1> starts,
                      Ints<1> snapshot, Ints<1> log, Ints<1> logged, Ints<1> pages, Out<Floats<2>> out,
                      Out<Floats<4>> new_matrices, Out<Floats<3>> new_tails, Out<Floats<3>> new_logs) {
  const Index count = dim(matrices, 0), heads = dim(matrices, 1), key_dim = dim(matrices, 2), size = dim(logs, 1);
  const Index value_dim = dim(matrices, 3), channels = 2 * key_heads * key_dim + heads * value_dim;
  const Index tokens = dim(x, 0), sequences = dim(log, 0), tail = dim(tails, 1);
  REQUIRE(key_heads > 0 && key_dim > 0 && heads * value_dim > 0 && heads % key_heads == 0 && size > 0 &&
              shaped(x, {tokens, channels + 2 * heads}) && shaped(taps, {tail + 1, channels}) &&
              shaped(decay_log, {heads}) && shaped(decay_bias, {heads}) && shaped(tails, {count, tail, channels}) &&
              shaped(logs, {count, size, dim(x, 1)}) && shaped(*out, {tokens, heads * value_dim}),
          "the cache was not made for this model");
  REQUIRE(shaped(starts, {sequences + 1}) && shaped(snapshot, {sequences}) && shaped(logged, {sequences}) &&
              shaped(pages, {tokens}),
          "the trail does not fit the batch");
  const int32_t *start = starts.typed_data(), *before = snapshot.typed_data(), *own = log.typed_data();
  const int32_t *held = logged.typed_data(), *page = pages.typed_data();
  REQUIRE(start[0] == 0 && std::is_sorted(start, start + sequences + 1) && start[sequences] <= tokens,
          "starts must rise from 0 to at most the number of tokens");
  for (Index s = 0; s < sequences; ++s)
    REQUIRE(start[s] == start[s + 1] ||
                (before[s] < count && held[s] >= 0 && held[s] < size && (!held[s] || (own[s] >= 0 && own[s] < count))),
            "the page table names a page outside the cache");
  REQUIRE(std::all_of(page, page + start[sequences], [&](int32_t p) { return p < count; }),
          "the page table names a page outside the cache");
  clear_from(start[sequences], out);
  return run(isa, &Kernels::delta_rule,
             DeltaRule{x.typed_data(),
                       taps.typed_data(),
                       decay_log.typed_data(),
                       decay_bias.typed_data(),
                       new_matrices->typed_data(),
                       new_tails->typed_data(),
                       new_logs->typed_data(),
                       start,
                       before,
                       own,
                       held,
                       page,
                       out->typed_data(),
                       sequences,
                       heads,
                       key_heads,
                       key_dim,
                       value_dim,
                       tail + 1,
                       size});
}

ffi::Error rms_norm(int32_t isa, float epsilon, bool centred, Ints<0> live, Floats<2> x, Floats<1> weight,
                    Out<Floats<2>> out) {
  REQUIRE(dim(x, 1) > 0 && shaped(weight, {dim(x, 1)}), "the norm's weight does not fit the input");
  const Index rows = clear_from(count(live), out);
  return run(isa, &Kernels::rms_norm,
             RmsNorm{x.typed_data(), weight.typed_data(), out->typed_data(), rows, dim(x, 1), epsilon, centred});
}

ffi::Error rotate(int32_t isa, int32_t rotated, Ints<0> live, Floats<3> x, Floats<2> cos, Floats<2> sin,
                  Out<Floats<3>> out) {
  const Index half = dim(cos, 1);
  REQUIRE(half > 0 && rotated > 0 && rotated <= dim(x, 1) && dim(x, 2) == 2 * half && shaped(cos, {dim(x, 0), half}) &&
              shaped(sin, {dim(x, 0), half}),
          "the angles do not fit the input");
  const Index rows = clear_from(count(live), out);
  return run(isa, &Kernels::rotate,
             Rotate{x.typed_data(), cos.typed_data(), sin.typed_data(), out->typed_data(), rows, dim(x, 1), rotated,
                    2 * half});
}

ffi::Error pointwise(int32_t isa, int32_t curve, float cap, float alpha, Ints<0> live, Floats<2> x,
                     Out<Floats<2>> out) {
  const Index parts = Curve(curve) <= Curve::glu ? 2 : 1;
  REQUIRE(dim(x, 1) > 0 && dim(x, 1) == parts * dim(*out, 1), "a gated input needs an even width");
  const Index rows = clear_from(count(live), out);
  return run(isa, &Kernels::pointwise,
             Pointwise{x.typed_data(), out->typed_data(), rows, dim(*out, 1), Curve(curve), cap, alpha});
}

ffi::Error maths(int32_t isa, int32_t function, Floats<2> x, Floats<1> y, Out<Floats<2>> out) {
  REQUIRE(dim(x, 1) > 0 && shaped(y, {dim(x, 0)}), "every row needs one operand");
  return run(isa, &Kernels::maths,
             Maths{x.typed_data(), y.typed_data(), out->typed_data(), dim(x, 0), dim(x, 1), Function(function)});
}

ffi::Error route(int32_t isa, bool normalised, bool sigmoid, int32_t groups, int32_t groups_used, Ints<0> live,
                 Floats<2> logits, ffi::RemainingArgs others, Out<Ints<2>> chosen, Out<Floats<2>> shares) {
  const Index experts = dim(logits, 1), used = dim(*chosen, 1);
  REQUIRE(groups_used > 0 && groups_used <= groups && experts % groups == 0 && (groups == 1 || experts > groups),
          "the experts do not divide into groups of two or more");
  REQUIRE(used > 0 && used <= experts / groups * groups_used, "there are too few experts to choose from");
  const float* bias = nullptr;
  if (!others.empty()) {
    const auto given = others.get<Floats<1>>(0);
    REQUIRE(given.has_value() && shaped(*given, {experts}), "the bias does not fit the experts");
    bias = given->typed_data();
  }
  clear_from(count(live), shares);
  const Index rows = clear_from(count(live), chosen);
  return run(isa, &Kernels::route,
             Route{logits.typed_data(), bias, chosen->typed_data(), shares->typed_data(), rows, experts, used,
                   normalised, sigmoid, groups, groups_used});
}

ffi::Error draw(int32_t isa, Ints<0> live, Floats<2> logits, ffi::Buffer<ffi::U32, 2> keys, Floats<1> temperature,
                Ints<1> top_k, Floats<1> top_p, Floats<1> min_p, Floats<1> floor, Floats<1> typical_p,
                Out<Ints<1>> tokens, Out<Floats<1>> logprobs) {
  const Index all = dim(logits, 0);
  REQUIRE(dim(logits, 1) > 0 && shaped(keys, {all, 2}) && shaped(temperature, {all}) && shaped(top_k, {all}) &&
              shaped(top_p, {all}) && shaped(min_p, {all}) && shaped(floor, {all}) && shaped(typical_p, {all}),
          "every row of logits needs one key and one of each setting");
  clear_from(count(live), logprobs);
  const Index rows = clear_from(count(live), tokens);
  return run(isa, &Kernels::draw,
             Draw{logits.typed_data(), keys.typed_data(), temperature.typed_data(), top_k.typed_data(),
                  top_p.typed_data(), min_p.typed_data(), floor.typed_data(), typical_p.typed_data(),
                  tokens->typed_data(), logprobs->typed_data(), rows, dim(logits, 1)});
}

ffi::Error logprobs(int32_t isa, Ints<0> live, Floats<2> logits, Ints<1> tokens, Ints<1> wanted, Out<Floats<1>> chosen,
                    Out<Ints<2>> top_tokens, Out<Floats<2>> top_logprobs) {
  const Index all = dim(logits, 0), vocabulary = dim(logits, 1);
  REQUIRE(shaped(tokens, {all}) && shaped(wanted, {all}), "every row of logits needs one token and one count");
  clear_from(0, top_tokens), clear_from(0, top_logprobs);
  const Index rows = clear_from(count(live), chosen);
  const int32_t* token = tokens.typed_data();
  REQUIRE(std::all_of(token, token + rows, [&](int32_t id) { return id >= 0 && id < vocabulary; }),
          "a token is outside the vocabulary");
  return run(isa, &Kernels::logprobs,
             Logprobs{logits.typed_data(), token, wanted.typed_data(), chosen->typed_data(), top_tokens->typed_data(),
                      top_logprobs->typed_data(), rows, vocabulary, dim(*top_tokens, 1)});
}

auto bind() { return ffi::Ffi::Bind().Attr<int32_t>("isa"); }

}  // namespace

#define HANDLER(name, signature)                                      \
  EXPORT XLA_FFI_Error* samesay_##name(XLA_FFI_CallFrame* frame) {    \
    static auto* const handler = bind() signature.To(name).release(); \
    return handler->Call(frame);                                      \
  }

// clang-format off
HANDLER(matmul, .Attr<int32_t>("group").Arg<Ints<0>>().Arg<Floats<2>>().Arg<Any>().RemainingArgs().Ret<Floats<2>>())
HANDLER(grouped_matmul, .Attr<int32_t>("group").Arg<Ints<1>>().Arg<Ints<1>>().Arg<Floats<2>>().Arg<Any>().RemainingArgs()
                        .Ret<Floats<2>>())
HANDLER(attention, .Attr<float>("scale").Attr<int32_t>("window").Attr<float>("cap").Arg<Floats<3>>().Arg<Any>().Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<2>>()
                   .RemainingArgs().Ret<Floats<3>>().Ret<Any>())
HANDLER(packed_attention, .Attr<float>("scale").Attr<int32_t>("window").Attr<float>("cap").Attr<int32_t>("bits")
                          .Arg<Floats<3>>().Arg<Any>().Arg<Any>().Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<2>>()
                          .Arg<Ints<2>>().Arg<Floats<3>>().RemainingArgs()
                          .Ret<Floats<3>>().Ret<Bytes>().Ret<Any>())
HANDLER(delta_rule, .Attr<int32_t>("key_heads").Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<1>>()
                    .Arg<Floats<4>>().Arg<Floats<3>>().Arg<Floats<3>>()
                    .Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<1>>()
                    .Ret<Floats<2>>().Ret<Floats<4>>().Ret<Floats<3>>().Ret<Floats<3>>())
HANDLER(rms_norm, .Attr<float>("epsilon").Attr<bool>("centred").Arg<Ints<0>>().Arg<Floats<2>>().Arg<Floats<1>>().Ret<Floats<2>>())
HANDLER(rotate, .Attr<int32_t>("rotated").Arg<Ints<0>>().Arg<Floats<3>>().Arg<Floats<2>>().Arg<Floats<2>>()
                .Ret<Floats<3>>())
HANDLER(pointwise, .Attr<int32_t>("curve").Attr<float>("cap").Attr<float>("alpha").Arg<Ints<0>>().Arg<Floats<2>>()
                   .Ret<Floats<2>>())
HANDLER(maths, .Attr<int32_t>("function").Arg<Floats<2>>().Arg<Floats<1>>().Ret<Floats<2>>())
HANDLER(route, .Attr<bool>("normalised").Attr<bool>("sigmoid").Attr<int32_t>("groups").Attr<int32_t>("groups_used")
               .Arg<Ints<0>>().Arg<Floats<2>>().RemainingArgs().Ret<Ints<2>>().Ret<Floats<2>>())
HANDLER(draw, .Arg<Ints<0>>().Arg<Floats<2>>().Arg<ffi::BufferR2<ffi::U32>>().Arg<Floats<1>>().Arg<Ints<1>>()
              .Arg<Floats<1>>().Arg<Floats<1>>().Arg<Floats<1>>().Arg<Floats<1>>().Ret<Ints<1>>().Ret<Floats<1>>())
HANDLER(logprobs, .Arg<Ints<0>>().Arg<Floats<2>>().Arg<Ints<1>>().Arg<Ints<1>>()
                  .Ret<Floats<1>>().Ret<Ints<2>>().Ret<Floats<2>>())
// clang-format on

}  // namespace samesay
