#include "kernels/layer_norm.h"

#include "cpu/parallel.h"
#include "cpu/vec.h"

namespace fusedet::layer_norm {
namespace {

// The mean of term(channel, count) along a row.
template <typename M, typename Term>
FUSEDET_INLINE M mean_of(int64_t channels, const Term& term) {
  Vec<M> sum = {};
  for_each_vector(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
    sum += count < kWidth ? keep_bits(term(c, count), (1u << count) - 1) : term(c, count);
  });
  auto part = sum.parts[0];
  for (int i = 1; i < Vec<M>::kParts; ++i) part += sum.parts[i];
  M lanes[Vec<M>::kLanes];
  std::memcpy(lanes, &part, sizeof(lanes));
#pragma GCC unroll 4
  for (int half = Vec<M>::kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0] / M(channels);
}

template <typename Body>
void for_each_row(batch_norm::Matrix shape, const Body& body) {
  parallel_for(shape.rows, ceil_div(kGrainElements, shape.channels),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) body(row, shape.channels);
               });
}

template <typename T, typename M = Math<T>>
void forward_as(const ForwardParams p) {
  for_each_row(p.shape, [p](int64_t row, int64_t channels) FUSEDET_LAMBDA {
    T* const x = static_cast<T*>(p.x) + row * channels;
    const auto mean = Vec<M>::all(mean_of<M>(
        channels, [&](int64_t c, int count) FUSEDET_LAMBDA { return load(x + c, count); }));
    const auto gap = [&](int64_t c, int count) FUSEDET_LAMBDA { return load(x + c, count) - mean; };
    const M var = mean_of<M>(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
      return gap(c, count) * gap(c, count);
    });
    const M invstd = static_cast<M*>(p.invstd)[row] = 1 / std::sqrt(var + M(p.eps));
    for_each_vector(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
      store<Subnormals::kMayVanish>(x + c, gap(c, count) * Vec<M>::all(invstd), count);
    });
  });
}

template <typename T, typename M = Math<T>>
void backward_as(const BackwardParams p) {
  for_each_row(p.shape, [p](int64_t row, int64_t channels) FUSEDET_LAMBDA {
    T* const grad = static_cast<T*>(p.grad) + row * channels;
    const T* const y = static_cast<const T*>(p.y) + row * channels;
    const auto dy = [&](int64_t c, int count) FUSEDET_LAMBDA {
      return load(grad + c, count) * load(static_cast<const M*>(p.weight) + c, count);
    };
    const auto mean = Vec<M>::all(mean_of<M>(channels, dy));
    const auto slope = Vec<M>::all(mean_of<M>(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
      return dy(c, count) * load(y + c, count);
    }));
    const auto invstd = Vec<M>::all(static_cast<const M*>(p.invstd)[row]);
    for_each_vector(channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
      store<Subnormals::kMayVanish>(
          grad + c, (dy(c, count) - mean - slope * load(y + c, count)) * invstd, count);
    });
  });
}

}  // namespace

void forward(Context context, const ForwardParams& p) {
  dispatch_without_half(context, [&](auto element) { forward_as<decltype(element)>(p); });
}

void backward(Context context, const BackwardParams& p) {
  dispatch_without_half(context, [&](auto element) { backward_as<decltype(element)>(p); });
}

}  // namespace fusedet::layer_norm
