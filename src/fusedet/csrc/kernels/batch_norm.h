// The kernels of norms, biases and activations, which cpu/ and cuda/ each implement.
//
// Activations are dense [rows, channels] matrices of the context's type T: channels-last memory.
// Per-channel vectors are of type Math<T>. A mask is [rows, mask_bytes(channels)]: bit c % 8 of
// byte c / 8 is set where the activation lets channel c's gradient through.
#pragma once

#include <cmath>

#include "kernels/common.h"

namespace fusedet::batch_norm {

// Only im2col's input takes kGelu.
enum class Activation { kIdentity, kRelu, kRelu6, kGelu };

struct Matrix {
  int64_t rows, channels;
};

// (x - mean) * invstd * weight + bias
struct Norm {
  const void* stats;   // [2, channels]: mean, invstd. Null: 0 and 1
  const void* weight;  // null: 1
  const void* bias;    // null: 0
};

struct StatsParams {
  Matrix shape;
  const void* x;
  double momentum, eps;
  double* workspace;
  void* stats;
  void* running_mean;  // both null, or both updated
  void* running_var;
};

struct FrozenStatsParams {
  int64_t channels;
  const void* running_mean;
  const void* running_var;
  double eps;
  void* stats;
};

// y = act(norm(x) + residual_norm(residual))
struct ApplyParams {
  Matrix shape;
  const void* x;
  Norm norm;
  const void* residual;  // may be null
  Norm residual_norm;    // null stats: the residual is added as it is
  Activation act;
  void* y;        // may be x
  uint8_t* mask;  // may be null
};

// Below, g is the gradient under the activation: dy where the mask is set or null, else 0.
struct GradSumsParams {
  Matrix shape;
  const void* dy;
  const uint8_t* mask;
  const void* x;  // null, with the stats: there is only a bias
  const void* stats;
  double* workspace;
  void* sums;  // [2, channels]: the gradients of bias and weight
  void* g;     // may be null
};

struct GradInputParams {
  Matrix shape;
  const void* dy;
  const uint8_t* mask;
  const void* x;
  Norm norm;
  const void* sums;  // null: the statistics were constants
  int64_t count;     // the rows behind stats and sums
  void* dx;
  void* dresidual;  // receives g; may be null
};

// dx += g
struct AddGradParams {
  Matrix shape;
  const void* dy;
  const uint8_t* mask;
  void* dx;
};

// The doubles that stats() and grad_sums() need as their workspace.
int64_t workspace_size(Matrix shape);

void stats(Context context, const StatsParams& p);
void frozen_stats(Context context, const FrozenStatsParams& p);
void apply(Context context, const ApplyParams& p);
void grad_sums(Context context, const GradSumsParams& p);
void grad_input(Context context, const GradInputParams& p);
void add_grad(Context context, const AddGradParams& p);

// The per-channel arithmetic, the same on every device.

FUSEDET_INLINE int64_t mask_bytes(int64_t channels) { return ceil_div(channels, 8); }

struct SumPair {
  double first, second;

  FUSEDET_INLINE void operator+=(const SumPair& other) {
    first += other.first;
    second += other.second;
  }
};

// Turns the sums of d and d^2 over `count` values into those of d + shift.
//
// Short runs of rows are summed in Math<T> around their own first value, and merged in double
// around `origin_of`. So neither a far-off mean nor an outlier cancels the variance's digits.
FUSEDET_INLINE SumPair shifted(SumPair sums, double count, double shift) {
  return {sums.first + count * shift, sums.second + shift * (2 * sums.first + count * shift)};
}

// A rough mean of a channel, given a function that reads it at a row.
template <typename Read>
FUSEDET_INLINE auto origin_of(int64_t rows, const Read& at) {
  return (at(rows / 8) + at(rows * 3 / 8) + (at(rows * 5 / 8) + at(rows * 7 / 8))) / 4;
}

// Stores channel c's statistics, given the sums of x - origin and of its square.
template <typename M>
FUSEDET_INLINE void store_stats(const StatsParams& p, int64_t c, SumPair sums, double origin) {
  const double count = double(p.shape.rows);
  const double offset = sums.first / count;
  const double spread = sums.second / count - offset * offset;
  const double var = spread < 0 ? 0 : spread;  // keeps NaN
  M* stats = static_cast<M*>(p.stats);
  stats[c] = M(origin + offset);
  stats[p.shape.channels + c] = var + p.eps == 0 ? M(0) : M(1 / sqrt(var + p.eps));
  if (p.running_mean) {
    M& running_mean = static_cast<M*>(p.running_mean)[c];
    M& running_var = static_cast<M*>(p.running_var)[c];
    running_mean = M((1 - p.momentum) * running_mean + p.momentum * (origin + offset));
    running_var = M((1 - p.momentum) * running_var + p.momentum * var * count / (count - 1));
  }
}

template <typename M>
FUSEDET_INLINE void store_frozen_stats(const FrozenStatsParams& p, int64_t c) {
  M* stats = static_cast<M*>(p.stats);
  stats[c] = static_cast<const M*>(p.running_mean)[c];
  stats[p.channels + c] = M(1 / sqrt(static_cast<const M*>(p.running_var)[c] + p.eps));
}

// Stores channel c's gradients, given the sums of g and of g * (x - mean).
template <typename M>
FUSEDET_INLINE void store_grad_sums(const void* stats, void* target, int64_t channels, int64_t c,
                                    SumPair sums) {
  const M invstd = stats ? static_cast<const M*>(stats)[channels + c] : M(0);
  static_cast<M*>(target)[c] = M(sums.first);
  static_cast<M*>(target)[channels + c] = M(sums.second * invstd);
}

// Maps x to (x - mean) * scale + shift. Folding the mean into the shift would lose digits.
template <typename M>
struct Affine {
  M mean, scale, shift;
};

template <typename M>
FUSEDET_INLINE Affine<M> forward_affine(const Norm& norm, int64_t channels, int64_t c) {
  const M* stats = static_cast<const M*>(norm.stats);
  const M weight = norm.weight ? static_cast<const M*>(norm.weight)[c] : M(1);
  const M bias = norm.bias ? static_cast<const M*>(norm.bias)[c] : M(0);
  if (!stats) return {M(0), weight, bias};
  return {stats[c], stats[channels + c] * weight, bias};
}

// What the statistics take from the gradient: dx = (g - correction(x)) * invstd * weight.
template <typename M>
FUSEDET_INLINE Affine<M> grad_correction(const GradInputParams& p, int64_t c) {
  const M* stats = static_cast<const M*>(p.norm.stats);
  const M* sums = static_cast<const M*>(p.sums);
  const int64_t second_row = p.shape.channels + c;
  return {stats[c], sums[second_row] * stats[second_row] / M(p.count), sums[c] / M(p.count)};
}

}  // namespace fusedet::batch_norm
