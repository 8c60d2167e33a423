#include "kernels/max_pool.h"

#include "cpu/affine_table.h"
#include "cpu/parallel.h"

namespace fusedet::max_pool {
namespace {

// Calls body(image, row) for each row of windows.
template <typename Body>
void for_each_row(const Shape& shape, const Body& body) {
  const int height = shape.pooled_height();
  parallel_for(shape.batch * height, ceil_div(kGrainElements, shape.width * shape.channels),
               [&](int64_t begin, int64_t end) {
                 const Body local = body;  // so that no store can change what it captured
                 for (int64_t i = begin; i < end; ++i) local(i / height, int(i % height));
               });
}

template <typename M>
using TapPart = Simd<uint8_t, Vec<M>::kLanes>;

template <typename M>
using IntPart = Simd<int32_t, Vec<M>::kLanes>;

template <typename M>
FUSEDET_INLINE void store_taps(uint64_t* words, const Vec<M>& taps, int count) {
  TapPart<M> bytes[Vec<M>::kParts];
  for (int i = 0; i < Vec<M>::kParts; ++i) {
    bytes[i] =
        __builtin_convertvector(__builtin_convertvector(taps.parts[i], IntPart<M>), TapPart<M>);
  }
  std::memcpy(words, bytes, count > 8 ? 16 : 8);
}

// A window's gradient, and the tap that won in each channel.
template <typename M>
struct Winners {
  Vec<M> grads = {};
  Simd<uint8_t, kWidth> taps = {};

  // The gradient in the channels whose winner is `tap`, else 0.
  FUSEDET_INLINE Vec<M> at(uint8_t tap) const {
#if defined(__AVX512BW__) && defined(__AVX512VL__)
    return keep_bits(grads, _mm_cmpeq_epi8_mask(__m128i(taps), _mm_set1_epi8(tap)));
#elif defined(__SSE2__)
    return keep_bits(grads, _mm_movemask_epi8(__m128i(taps == tap)));
#else
    uint32_t bits = 0;
    for (int lane = 0; lane < kWidth; ++lane) bits |= (taps[lane] == tap) << lane;
    return keep_bits(grads, bits);
#endif
  }
};

template <typename T>
void pick_as(const PickParams& p) {
  using M = Math<T>;
  const Shape s = p.shape;
  auto directions = batch_norm::channel_table<M>(s.channels);
  for (int64_t c = 0; c < s.channels; ++c) directions[c] = direction<M>(p, c);
  for_each_row(s, [p, s, directions = directions.data()](int64_t image, int row) {
    for (int column = 0; column < s.pooled_width(); ++column) {
      const int64_t corner = (image * s.height + 2 * row - 1) * s.width + 2 * column - 1;
      const int64_t window = (image * s.pooled_height() + row) * s.pooled_width() + column;
      const auto search = [&](int top, int bottom, int left, int right) FUSEDET_LAMBDA {
        for_each_vector(s.channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
          const auto read = [&](int i, int j) FUSEDET_LAMBDA {
            const int64_t pixel = corner + int64_t(i) * s.width + j;
            return load(static_cast<const T*>(p.x) + pixel * s.channels + c, count);
          };
          const Vec<M> sign = load(directions + c);
          Vec<M> picked = read(top, left), best = picked * sign,
                 taps = Vec<M>::all(M(3 * top + left));
#pragma GCC unroll 8
          for (int tap = 1; tap < 9; ++tap) {
            const int i = tap / 3, j = tap % 3;
            if (i < top || i >= bottom || j < left || j >= right) continue;
            const Vec<M> value = read(i, j), key = value * sign;
#pragma GCC unroll 8
            for (int k = 0; k < Vec<M>::kParts; ++k) {
              const auto wins = (key.parts[k] > best.parts[k]) | (key.parts[k] != key.parts[k]);
              best.parts[k] = wins ? key.parts[k] : best.parts[k];
              picked.parts[k] = wins ? value.parts[k] : picked.parts[k];
              taps.parts[k] = wins ? M(tap) : taps.parts[k];
            }
          }
          store(static_cast<T*>(p.picked) + window * s.channels + c, picked, count);
          if (p.taps) store_taps(p.taps + window * s.tap_words() + c / 8, taps, count);
        });
      };
      const int bottom = std::min(3, s.height + 1 - 2 * row),
                right = std::min(3, s.width + 1 - 2 * column);
      const bool whole = row > 0 && column > 0 && bottom == 3 && right == 3;
      whole ? search(0, 3, 0, 3) : search(row == 0, bottom, column == 0, right);
    }
  });
}

// The 2x2 pixels from a window's centre on lie in that window and in three of its neighbours.
template <typename T>
void grad_input_as(const GradInputParams& p) {
  using M = Math<T>;
  const Shape s = p.shape;
  const auto norm = batch_norm::forward_table<M>(p.norm.norm, s.channels);
  const auto corrections = batch_norm::correction_table<M>(p.norm);
  for_each_row(s, [&, p, s](int64_t image, int row) {
    const int columns = s.pooled_width();
    const bool has_below = row + 1 < s.pooled_height(), is_tall = 2 * row + 1 < s.height;
    for (int column = 0; column < columns; ++column) {
      const bool has_beside = column + 1 < columns, is_wide = 2 * column + 1 < s.width;
      const int64_t window = (image * s.pooled_height() + row) * columns + column;
      const int64_t centre = (image * s.height + 2 * row) * s.width + 2 * column;
      for_each_vector(s.channels, [&](int64_t c, int count) FUSEDET_LAMBDA {
        const auto winners = [&](bool exists, int64_t window) FUSEDET_LAMBDA {
          Winners<M> found;
          if (!exists) return found;
          found.grads = load(static_cast<const T*>(p.norm.dy) + window * s.channels + c, count);
          std::memcpy(&found.taps, p.taps + window * s.tap_words() + c / 8, count > 8 ? 16 : 8);
          return found;
        };
        auto write = [&, correction = corrections.at(c), scale = load(&norm.scale[c])](
                         int64_t pixel, Vec<M> g) FUSEDET_LAMBDA {
          const int64_t place = pixel * s.channels + c;
          if (p.norm.sums) g = g - correction(load(static_cast<const T*>(p.norm.x) + place, count));
          store(static_cast<T*>(p.norm.dx) + place, g * scale, count);
        };
        auto own = winners(true, window), beside = winners(has_beside, window + 1);
        auto below = winners(has_below, window + columns);
        auto last = winners(has_below && has_beside, window + columns + 1);
        write(centre, own.at(4));
        if (is_wide) write(centre + 1, own.at(5) + beside.at(3));
        if (is_tall) write(centre + s.width, own.at(7) + below.at(1));
        if (is_wide && is_tall)
          write(centre + s.width + 1, own.at(8) + beside.at(6) + below.at(2) + last.at(0));
      });
    }
  });
}

}  // namespace

void pick(Context context, const PickParams& p) {
  dispatch(context, [&](auto element) { pick_as<decltype(element)>(p); });
}

void grad_input(Context context, const GradInputParams& p) {
  dispatch(context, [&](auto element) { grad_input_as<decltype(element)>(p); });
}

}  // namespace fusedet::max_pool
