// Prints what the check at load says of right kernels, and then of kernels that get one bit wrong in one format.
#include <cstdio>

#include "dispatch.h"

namespace samesay {
void right(const Matmul& m) { avx2.matmul(m); }
const Kernels portable = {right}, avx = {}, avx512bw = {};
}  // namespace samesay
using namespace samesay;

Type flawed;

void wrong(const Matmul& m) {
  right(m);
  if (m.type == flawed && m.rows > 1) *reinterpret_cast<char*>(m.out + m.rows * m.columns - 1) ^= 1;
}

int main() {
  for (int type = -1; type <= int(Type::mxfp4); ++type)
    flawed = Type(type), std::printf("%d ", agrees_with_portable({wrong}));
}
