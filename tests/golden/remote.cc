// Runs an engine's kernels in another program, which may be for another processor.
//
// Built with an instruction set's kernels, this is that program. Built with the XLA bindings, it stands in for every
// set, and sends each call's arguments and arrays to the command in REMOTE_KERNELS.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "api.h"
#include "threads.h"

namespace samesay {
namespace {

struct Array {
  void** field;  // of the arguments
  Index bytes;
  bool is_written;
};
using Arrays = std::vector<Array>;

template <class T>
Array in(T*& field, Index bytes) {
  return {(void**)&field, field ? bytes : 0, false};
}
template <class T>
Array out(T*& field, Index bytes) {
  return {(void**)&field, bytes, true};
}

Index up(Index size, Index piece) { return (size + piece - 1) / piece * piece; }
Index size_of(Type type) { return type == Type::f32 ? 4 : type == Type::int8 ? 1 : 2; }

Arrays arrays(Matmul& m) {
  const Index columns = up(m.columns, kStrip), groups = m.scales ? up(m.depth, m.group) / m.group : 0;
  const Index depth = m.scales ? groups * m.group : m.type == Type::bf16 ? up(m.depth, kQuad) : m.depth;
  const Index weights = m.type == Type::q8_0 ? depth : m.type > Type::int8 ? depth / 2 : depth * size_of(m.type);
  const Index all = 4 * m.rows * m.columns;
  return {in(m.x, 4 * m.rows * m.depth),
          in(m.weights, columns * weights),
          in(m.scales, (m.type == Type::nf4_f32 ? 4
                        : m.type == Type::mxfp4 ? 1
                                                : 2) *
                           columns * groups),
          in(m.offsets, (m.type == Type::q4_1 ? 2 : 1) * columns * groups),
          in(m.residual, all),
          out(m.out, all)};
}
Arrays arrays(Attention& a) {
  const Index places = a.sequences * a.table_width, head = 4 * a.starts[a.sequences] * a.head_dim;
  const Index sides = a.kv_heads * (a.latent ? 1 : 2);
  const Index page = sides * a.page_size * (a.head_dim + 2 * (a.type == Type::int8)) * size_of(a.type);
  return {in(a.qkv, head * (a.heads + sides)),
          in(a.sinks, 4 * a.heads),
          in(a.starts, 4 * (a.sequences + 1)),
          in(a.lengths, 4 * a.sequences),
          in(a.page_table, 4 * places),
          out(a.pages, page * (1 + *std::max_element(a.page_table, a.page_table + places))),
          out(a.out, head * a.heads / a.head_dim * (a.latent ? a.latent : a.head_dim))};
}
Arrays arrays(PackedAttention& p) {
  const Attention& a = p.recent;
  const Index places = a.sequences * a.table_width, page = a.kv_heads * a.page_size * (a.head_dim * p.bits / 4 + 4);
  Arrays all = arrays(p.recent);
  all.insert(all.end(), {in(p.history_table, 4 * places), in(p.balance, 12 * a.kv_heads * a.head_dim),
                         out(p.history, page * (1 + *std::max_element(p.history_table, p.history_table + places)))});
  return all;
}
Arrays arrays(RmsNorm& n) {
  return {in(n.x, 4 * n.rows * n.width), in(n.weight, 4 * n.width), out(n.out, 4 * n.rows * n.width)};
}
Arrays arrays(Rotate& t) {
  const Index head = 4 * t.rows * t.head_dim;
  return {in(t.x, head * t.heads), in(t.cos, head / 2), in(t.sin, head / 2), out(t.out, head * t.heads)};
}
Arrays arrays(Pointwise& p) {
  return {in(p.x, (p.curve <= Curve::glu ? 8 : 4) * p.rows * p.width), out(p.out, 4 * p.rows * p.width)};
}
Arrays arrays(Maths& m) {
  return {in(m.x, 4 * m.rows * m.width), in(m.y, 4 * m.rows), out(m.out, 4 * m.rows * m.width)};
}
Arrays arrays(Route& t) {
  const Index each = 4 * t.rows;
  return {in(t.logits, each * t.experts), in(t.bias, 4 * t.experts), out(t.chosen, each * t.used),
          out(t.shares, each * t.used)};
}
Arrays arrays(Draw& d) {
  const Index each = 4 * d.rows;
  return {in(d.logits, each * d.vocabulary),
          in(d.keys, 2 * each),
          in(d.temperature, each),
          in(d.top_k, each),
          in(d.top_p, each),
          in(d.min_p, each),
          in(d.floor, each),
          in(d.typical_p, each),
          out(d.tokens, each),
          out(d.logprobs, each)};
}
Arrays arrays(Logprobs& l) {
  const Index each = 4 * l.rows;
  return {in(l.logits, each * l.vocabulary),
          in(l.tokens, each),
          in(l.wanted, each),
          out(l.chosen, each),
          out(l.top_tokens, each * l.capacity),
          out(l.top_logprobs, each * l.capacity)};
}
Arrays arrays(DeltaRule& d) {
  const Index tokens = d.starts[d.sequences], each = 4 * d.sequences;
  const Index channels = 4 * (2 * d.key_heads * d.key_dim + d.heads * d.value_dim), row = channels + 8 * d.heads;
  Index pages = 0;
  for (Index t = 0; t < tokens; ++t) pages = std::max<Index>(pages, d.pages[t] + 1);
  for (Index s = 0; s < d.sequences; ++s)
    if (d.starts[s] < d.starts[s + 1])
      pages = std::max<Index>({pages, d.snapshot[s] + 1, d.logged[s] ? d.log[s] + 1 : 0});
  return {in(d.x, tokens * row),
          in(d.weights, d.taps * channels),
          in(d.decay_log, 4 * d.heads),
          in(d.decay_bias, 4 * d.heads),
          out(d.matrices, 4 * pages * d.heads * d.key_dim * d.value_dim),
          out(d.tails, pages * (d.taps - 1) * channels),
          out(d.logs, pages * d.page_size * row),
          in(d.starts, each + 4),
          in(d.snapshot, each),
          in(d.log, each),
          in(d.logged, each),
          in(d.pages, 4 * tokens),
          out(d.out, 4 * tokens * d.heads * d.value_dim)};
}

// A call is this, the arguments, and for each array its place among them, its size, and its bytes.
struct Header {
  Index kernel, bytes, arrays;
};
struct Place {
  Index offset, bytes, is_written;
};

template <class Transfer>
void all(const Transfer& transfer, int channel, void* data, Index bytes) {
  for (Index done = 0, more; done < bytes; done += more)
    if ((more = transfer(channel, static_cast<char*>(data) + done, bytes - done)) <= 0) _exit(1);
}

#if !defined(SAMESAY_ISA)
std::mutex lock;
int calls = 0;

int channel() {
  static const int own = [] {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) abort();
    const char* command = getenv("REMOTE_KERNELS");
    if (vfork() == 0) dup2(ends[1], 0), execl("/bin/sh", "sh", "-c", command, nullptr), _exit(1);
    close(ends[1]);
    return ends[0];
  }();
  return own;
}

template <Index Kernel, class Arguments>
void forward(const Arguments& given) {
  const std::lock_guard<std::mutex> held(lock);
  Arguments arguments = given;
  const Arrays own = arrays(arguments);
  Header header{Kernel, sizeof arguments, Index(own.size())};
  all(write, channel(), &header, sizeof header), all(write, channel(), &arguments, sizeof arguments);
  for (const Array& array : own) {
    Place place{(char*)array.field - (char*)&arguments, array.bytes, array.is_written};
    all(write, channel(), &place, sizeof place), all(write, channel(), *array.field, array.bytes);
  }
  for (const Array& array : own) all(read, channel(), *array.field, array.is_written * array.bytes);
  ++calls;
}

constexpr Kernels kRemote = {forward<0>, forward<1>, forward<2>, forward<3>, forward<4>, forward<5>,
                             forward<6>, forward<7>, forward<8>, forward<9>, forward<10>};
#endif

}  // namespace

#if !defined(SAMESAY_ISA)
const Kernels portable = kRemote, avx = kRemote, avx2 = kRemote, avx512bw = kRemote;
extern "C" __attribute__((visibility("default"))) int remote_calls() { return calls; }
#endif

}  // namespace samesay

#if defined(SAMESAY_ISA)
int main() {
  using namespace samesay;
  set_threads(1);
  for (Header header;;) {
    all(read, 0, &header, sizeof header);
    std::vector<char> arguments(header.bytes);
    all(read, 0, arguments.data(), header.bytes);
    std::vector<Place> places(header.arrays);
    std::vector<std::vector<char>> data;
    for (Place& place : places) {
      all(read, 0, &place, sizeof place);
      all(read, 0, data.emplace_back(place.bytes).data(), place.bytes);
      *reinterpret_cast<void**>(&arguments[place.offset]) = place.bytes ? data.back().data() : nullptr;
    }
    reinterpret_cast<void (*const*)(const void*)>(&SAMESAY_ISA)[header.kernel](arguments.data());
    for (Index i = 0; i < header.arrays; ++i) all(write, 0, data[i].data(), places[i].is_written * places[i].bytes);
  }
}
#endif
