// The inverse of a unit lower triangular matrix, by blocks of 16 x 16 that stay in a warp's registers.
//
// It is block substitution on tensor cores, in tf32. The usual shortcut, (I - A)(I + A^2)(I + A^4)...,
// cancels huge terms where keys are nearly parallel.
#pragma once
#include "linear/chunked/record.cuh"

struct Block {
  Fragment<2> at;

  // A block in shared memory, which only the same lane of a warp can read back.
  DEVICE void store(float4 *to) const {
#pragma unroll
    for (int n = 0; n < 2; n++) to[n * WARP + lane_index()] = {at[n][0], at[n][1], at[n][2], at[n][3]};
  }
  static DEVICE Block load(const float4 *from) {
    float4 a = from[lane_index()], b = from[WARP + lane_index()];
    return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
  }
};

// sum + x y^T. The sum's index may run in any order, and in this one a result is an operand as it lies.
// With HALVES, x and y have entries only in their two diagonal squares of 8 x 8.
template <bool HALVES = false>
DEVICE Block add_product(Block sum, const Block &x, const Block &y) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int step = i / 2, n = i % 2;
    const float(&a)[4] = x.at[step], (&b)[4] = y.at[step];
    if (!HALVES || step == n)
      multiply_add_tf32(sum.at[n], {a[0], a[2], a[1], a[3]}, {b[2 * n], b[2 * n + 1]});
  }
  return sum;
}

// (I - N)^-1 and its transpose, where N is zero from the diagonal up.
struct Inverse {
  Block plain, transposed;

  DEVICE Inverse(Block N) {
    Block identity;
    for_each(identity.at, [](float &x, int half, int c) { x = fragment_row(half) == c + fragment_column(); });
    plain = between_halves<1>(N);
    for_each(plain.at, [&](float &x, int half, int c) { x += entry(identity.at, half, c); });
    transposed = add_product<true>({}, identity, plain);
    double_up<2>(N), double_up<4>(N), double_up<8>(N);
  }

private:
  template <int HALF>
  static DEVICE Block between_halves(Block N) {
    for_each(N.at, [](float &x, int half, int c) {
      x = (fragment_row(half) ^ (c + fragment_column())) / HALF == 1 ? x : 0;
    });
    return N;
  }

  // From the inverse T of the diagonal squares of HALF to that of squares of twice the size: T + T N T.
  template <int HALF>
  DEVICE void double_up(const Block &N) {
    constexpr bool HALVES = HALF < 8;
    Block turned = add_product<HALVES>({}, transposed, between_halves<HALF>(N)); // (N T)^T
    transposed = add_product<HALVES>(transposed, turned, plain);
    plain = add_product<HALVES>(plain, plain, turned);
  }
};

// The blocks of a lower triangular matrix.
struct Triangle {
  float4 blocks[BLOCKS * (BLOCKS + 1) / 2][2 * WARP];

  DEVICE float4 *at(u32 row, u32 column) { return blocks[row * (row + 1) / 2 + column]; }
};

// What gives (I - N)^-1 and P (I - N)^-1, a column of blocks at a time.
struct System {
  Triangle N, P; // on N's diagonal are the inverses
  float4 transposed[BLOCKS][2 * WARP];

  // Calls emit(row, block of the inverse, block of the product) down a column, with both transposed.
  template <class Emit>
  DEVICE void solve(int column, Emit emit) {
    Block solved[BLOCKS] = {Block::load(transposed[column])};
#pragma unroll
    for (int below = 0; below < BLOCKS; below++) {
      int row = column + below;
      if (row >= BLOCKS) break;
      Block sum = {}, product = {};
#pragma unroll
      for (int i = 0; i < below; i++) sum = add_product(sum, solved[i], Block::load(N.at(row, column + i)));
      if (below) solved[below] = add_product({}, sum, Block::load(N.at(row, row)));
#pragma unroll
      for (int i = 0; i <= below; i++)
        product = add_product(product, solved[i], Block::load(P.at(row, column + i)));
      emit(row, solved[below], product);
    }
  }
};
