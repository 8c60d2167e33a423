// How the convolutions read and write images, with the norms that ride on that.
//
// `at(c, count)` gives a function of a pixel for those channels, whose values stay in registers.
// GCC leaves them in memory if that function is declared const.
#pragma once

#include "cpu/affine_table.h"
#include "cpu/gelu.h"
#include "cpu/parallel.h"
#include "kernels/convolution.h"

namespace fusedet::convolution {

using batch_norm::Activation;
using batch_norm::AffineTable;
using batch_norm::SumPair;

template <typename M>
Bounds<M> bounds_of(Activation act) {
  return {M(act == Activation::kIdentity ? -INFINITY : 0),
          M(act == Activation::kRelu6 ? 6 : INFINITY)};
}

// A channels-last tensor. Each access asks for the same channels kAhead pixels on.
template <typename T, int kAhead>
struct Image {
  T* data;
  int64_t channels;

  Image(const void* memory, int64_t channels)
      : data(static_cast<T*>(const_cast<void*>(memory))), channels(channels) {}

  FUSEDET_INLINE T* at(int64_t pixel, int64_t c) const {
    T* place = data + pixel * channels + c;
    __builtin_prefetch(place + kAhead * channels, 0, 2);
    return place;
  }

  FUSEDET_INLINE Vec<Math<T>> read(int64_t pixel, int64_t c, int count) const {
    return load(at(pixel, c), count);
  }

  FUSEDET_INLINE Vec<Math<T>> read(int64_t pixel, int64_t c, int count, const uint8_t* mask) const {
    if (!mask || count == 0) return read(pixel, c, count);
    const uint8_t* bytes = mask + pixel * int64_t(uint64_t(channels + 7) / 8) + uint64_t(c) / 8;
    return keep_bits(read(pixel, c, count), count > 8 ? bytes[0] | bytes[1] << 8 : bytes[0]);
  }
};

template <typename T, int kAhead, bool kGelu = false>
struct InputReader {
  using M = Math<T>;

  const Image<T, kAhead> x;
  const bool normalized;
  const AffineTable<M> norm;
  const Bounds<M> bounds;

  InputReader(const Input& input, int64_t channels)
      : x(input.x, channels),
        normalized(input.norm.stats),
        norm(batch_norm::forward_table<M>(input.norm, channels)),
        bounds(bounds_of<M>(input.act)) {}

  FUSEDET_INLINE auto at(int64_t c, int count = kWidth) const {
    return [x = x, on = normalized, affine = norm.at(c), bounds = bounds, c, count](int64_t pixel)
               FUSEDET_LAMBDA {
                 const Vec<M> value = x.read(pixel, c, count);
                 if constexpr (kGelu) return gelu<T>(affine(value));
                 return on ? bounds(affine(value)) : value;
               };
  }
};

// Gives the gradient of the convolution's output, from that of the norm after it.
template <typename T, int kAhead>
struct GradReader {
  using M = Math<T>;

  const Image<T, kAhead> dy, y;
  const uint8_t* const mask;
  const AffineTable<M> norm, correction;

  explicit GradReader(const batch_norm::GradInputParams& p)
      : dy(p.dy, p.shape.channels),
        y(p.sums ? p.x : nullptr, p.shape.channels),
        mask(p.mask),
        norm(batch_norm::forward_table<M>(p.norm, p.shape.channels)),
        correction(batch_norm::correction_table<M>(p)) {}

  FUSEDET_INLINE auto at(int64_t c, int count = kWidth) const {
    return [dy = dy, y = Image<T, kAhead>(y.data, dy.channels), mask = mask, c, count,
            scale = norm.at(c).scale, correction = correction.at(c)](int64_t pixel) FUSEDET_LAMBDA {
      const Vec<M> g = dy.read(pixel, c, count, mask);
      return (y.data ? g - correction(y.read(pixel, c, count)) : g) * scale;
    };
  }
};

// Adds the bias and the residual, applies the activation, and stores. It returns what it stored.
template <typename T, int kAhead>
struct OutputWriter {
  using M = Math<T>;

  const Image<T, kAhead> y, residual;
  const Bounds<M> bounds;
  const AffineTable<M> folded;

  OutputWriter(void* y, int64_t channels, const batch_norm::Norm& folded, const void* residual,
               batch_norm::Activation act)
      : y(y, channels),
        residual(residual, channels),
        bounds(bounds_of<M>(act)),
        folded(batch_norm::forward_table<M>(folded, channels)) {}

  explicit OutputWriter(const ForwardParams& p)
      : OutputWriter(p.y, p.shape.outputs, p.folded, p.residual, p.act) {}

  FUSEDET_INLINE auto at(int64_t c, int count = kWidth) const {
    return [y = y, residual = Image<T, kAhead>(residual.data, y.channels), bounds = bounds,
            bias = folded(Vec<M>{}, c), c, count](int64_t pixel, Vec<M> value) FUSEDET_LAMBDA {
      value += bias;
      if (residual.data) value += residual.read(pixel, c, count);
      value = bounds(value);
      store<Subnormals::kMayVanish>(y.at(pixel, c), value, count);
      return rounded<T>(value);
    };
  }
};

// Adds the other branch's gradient, goes back through the input's activation, and stores.
template <typename T, int kAhead, bool kGelu = false>
struct InputGradWriter {
  using M = Math<T>;

  const InputReader<T, kAhead, kGelu>& input;
  const Image<T, kAhead> dx, added;
  const uint8_t* const added_mask;

  InputGradWriter(const BackwardParams& p, const InputReader<T, kAhead, kGelu>& input)
      : input(input),
        dx(p.dx, p.shape.inputs),
        added(p.added, p.shape.inputs),
        added_mask(p.added_mask) {}

  // `total` and `product` gather the sums for the input's norm.
  FUSEDET_INLINE auto at(int64_t c, int count, Vec<M>& total, Vec<M>& product) const {
    return [&total, &product, dx = dx, added = Image<T, kAhead>(added.data, dx.channels),
            mask = added_mask, x = Image<T, kAhead>(input.x.data, dx.channels),
            on = input.normalized, norm = input.norm.at(c), bounds = input.bounds, c,
            count](int64_t pixel, Vec<M> g) FUSEDET_LAMBDA {
      if (added.data) g += added.read(pixel, c, count, mask);
      if (on) {
        const Vec<M> value = x.read(pixel, c, count), z = norm(value);
        if constexpr (kGelu) {
          g = rounded<T>(g * gelu_slope<T>(z));
        } else {
          g = rounded<T>(unless_clamped(g, z, bounds));
        }
        total += g;
        product += g * (value - norm.mean);
      }
      store<Subnormals::kMayVanish>(dx.at(pixel, c), g, count);
    };
  }
};

// Sums of some pixels' values and of their squares, around the first value.
template <typename M>
struct Moments {
  Vec<M> pivot, sum = {}, squares = {};

  FUSEDET_INLINE void add(const Vec<M>& value) {
    const Vec<M> gap = value - pivot;
    sum += gap;
    squares += gap * gap;
  }

  FUSEDET_INLINE void operator+=(const Moments& other) {
    sum += other.sum;
    squares += other.squares;
  }

  void add_to(SumPair* totals, int64_t pixels) const {
    M lanes[3][kWidth];
    std::memcpy(lanes, this, sizeof(lanes));
    for (int i = 0; i < kWidth; ++i)
      totals[i] += batch_norm::shifted({lanes[1][i], lanes[2][i]}, pixels, lanes[0][i]);
  }
};

template <typename M>
void add_sums(SumPair* totals, const Vec<M>& first, const Vec<M>& second) {
  M lanes[2][kWidth];
  store(lanes[0], first);
  store(lanes[1], second);
  for (int i = 0; i < kWidth; ++i) totals[i] += {lanes[0][i], lanes[1][i]};
}

// Adds `count` further shares of a filter's gradient, which lie one after the other, to the first.
template <typename M>
void add_shares(M* totals, const M* shares, int64_t count, int64_t size) {
  parallel_for(count > 0 ? size : 0, kGrainElements / (count + 1), [=](int64_t begin, int64_t end) {
    for_each_vector(end - begin, [&](int64_t i, int lanes) FUSEDET_LAMBDA {
      Vec<M> total = load(totals + begin + i, lanes);
      for (int64_t share = 0; share < count; ++share)
        total += load(shares + share * size + begin + i, lanes);
      store(totals + begin + i, total, lanes);
    });
  });
}

// Two sums per channel, kept apart for each group of pixels until the end.
class GroupSums {
 public:
  GroupSums(int64_t groups, int64_t channels)
      : pitch_(round_up(channels, kWidth)), sums_(groups * pitch_) {}

  SumPair* of(int64_t group) { return sums_.data() + group * pitch_; }

  SumPair total(int64_t c) const {
    SumPair sum = {};
    for (size_t i = c; i < sums_.size(); i += pitch_) sum += sums_[i];
    return sum;
  }

  template <typename M>
  void store_stats(const ForwardParams& p) const {
    for (int64_t c = 0; p.y_stats.stats && c < p.shape.outputs; ++c) {
      batch_norm::store_stats<M>(p.y_stats, c, total(c), 0);
    }
  }

  template <typename M>
  void store_grad_sums(const BackwardParams& p) const {
    for (int64_t c = 0; p.x_sums && c < p.shape.inputs; ++c) {
      batch_norm::store_grad_sums<M>(p.input.norm.stats, p.x_sums, p.shape.inputs, c, total(c));
    }
  }

 private:
  int64_t pitch_;
  std::vector<SumPair> sums_;
};

}  // namespace fusedet::convolution
