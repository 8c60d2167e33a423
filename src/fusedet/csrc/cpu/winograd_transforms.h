// The transforms of F(4x4, 3x3), on sixteen channels at a time.
//
// A 4x4 tile of the result is to_tile(from_filter(filter) * from_patch(6x6 patch around the tile)).
// from_tile and to_filter are the transposes of to_tile and from_filter.
#pragma once

#include <array>

#include "cpu/vec.h"

namespace fusedet::winograd {

constexpr int kTaps = 3, kTile = 4, kPatch = 6, kPoints = kPatch * kPatch;

// The polynomials are evaluated at 0, +-a, +-b and infinity, with ab = 1. These round far less
// than the customary 1 and 2, and cost no more.
constexpr double kA = 2.0 / 3, kB = 1.5;
constexpr double kA2 = kA * kA, kB2 = kB * kB;
// Lagrange's denominators.
constexpr double kWeightA = 1 / (2 * kA2 * (kA2 - kB2)), kWeightB = 1 / (2 * kB2 * (kB2 - kA2));

template <typename M, size_t kSize>
using Line = std::array<Vec<M>, kSize>;

template <typename M, size_t kSize>
using Square = std::array<Line<M, kSize>, kSize>;

template <typename M>
FUSEDET_INLINE Vec<M> operator*(double factor, const Vec<M>& v) {
  return Vec<M>::all(M(factor)) * v;
}

template <typename M, size_t kSize, typename Read>
FUSEDET_INLINE Line<M, kSize> line_of(const Read& read) {
  Line<M, kSize> line;
#pragma GCC unroll 6
  for (size_t j = 0; j < kSize; ++j) line[j] = read(j);
  return line;
}

struct FromPatch {
  template <typename M>
  static FUSEDET_INLINE Line<M, kPatch> of(const Line<M, kPatch>& d) {
    const Vec<M> even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    const Vec<M> even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    return {d[0] + d[4] - (kA2 + kB2) * d[2],
            even_a + kA * odd_a,
            even_a - kA * odd_a,
            even_b + kB * odd_b,
            even_b - kB * odd_b,
            d[1] + d[5] - (kA2 + kB2) * d[3]};
  }
};

struct ToTile {
  template <typename M>
  static FUSEDET_INLINE Line<M, kTile> of(const Line<M, kPatch>& m) {
    const Vec<M> even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Vec<M> even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
            m[5] + kA2 * kA * odd_a + kB2 * kB * odd_b};
  }
};

struct FromTile {
  template <typename M>
  static FUSEDET_INLINE Line<M, kPatch> of(const Line<M, kTile>& t) {
    const Vec<M> even_a = t[0] + kA2 * t[2], odd_a = t[1] + kA2 * t[3];
    const Vec<M> even_b = t[0] + kB2 * t[2], odd_b = t[1] + kB2 * t[3];
    return {
        t[0], even_a + kA * odd_a, even_a - kA * odd_a, even_b + kB * odd_b, even_b - kB * odd_b,
        t[3]};
  }
};

struct FromFilter {
  template <typename M>
  static FUSEDET_INLINE Line<M, kPatch> of(const Line<M, kTaps>& g) {
    const Vec<M> even_a = kWeightA * (g[0] + kA2 * g[2]), even_b = kWeightB * (g[0] + kB2 * g[2]);
    return {g[0],
            even_a + kWeightA * kA * g[1],
            even_a - kWeightA * kA * g[1],
            even_b + kWeightB * kB * g[1],
            even_b - kWeightB * kB * g[1],
            g[2]};
  }
};

struct ToFilter {
  template <typename M>
  static FUSEDET_INLINE Line<M, kTaps> of(const Line<M, kPatch>& u) {
    const Vec<M> even_a = kWeightA * (u[1] + u[2]), even_b = kWeightB * (u[3] + u[4]);
    return {u[0] + even_a + even_b, kWeightA * kA * (u[1] - u[2]) + kWeightB * kB * (u[3] - u[4]),
            u[5] + kA2 * even_a + kB2 * even_b};
  }
};

// Transforms the kSize lines read(row) along both axes, into write(row, column, value).
template <typename Transform, typename M, size_t kSize, typename Read, typename Write>
FUSEDET_INLINE void transform(const Read& read, const Write& write) {
  using Result = decltype(Transform::of(Line<M, kSize>{}));
  constexpr int kResultSize = std::tuple_size_v<Result>;
  Result rows[kSize];
#pragma GCC unroll 1
  for (size_t i = 0; i < kSize; ++i) rows[i] = Transform::of(read(i));
#pragma GCC unroll 1
  for (int j = 0; j < kResultSize; ++j) {
    Line<M, kSize> column;
#pragma GCC unroll 6
    for (size_t i = 0; i < kSize; ++i) column[i] = rows[i][j];
    const Result result = Transform::of(column);
#pragma GCC unroll 6
    for (int i = 0; i < kResultSize; ++i) write(i, j, result[i]);
  }
}

}  // namespace fusedet::winograd
