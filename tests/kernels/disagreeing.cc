// Prints what the check at load says of right kernels, and then of kernels that get one bit wrong in one format.
#include <cstdio>
#include <initializer_list>

#include "dispatch.h"

namespace samesay {
void right(const Matmul& m) { avx2.matmul(m); }
const Kernels portable = {right}, avx512bw = {};
}  // namespace samesay
using namespace samesay;

Type flawed;

void wrong(const Matmul& m) {
  right(m);
  if (m.type == flawed && m.rows > 1) *reinterpret_cast<char*>(m.out + m.rows * m.columns - 1) ^= 1;
}

int main() {
  for (Type type : {Type::f32, Type::bf16, Type::int8, Type::q8_0, Type::int4, Type::mxfp4})
    flawed = type, std::printf("%d ", agrees_with_portable({wrong}));
}
