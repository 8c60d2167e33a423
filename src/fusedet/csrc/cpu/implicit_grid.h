// The grid on which a convolution is a sum of shifted matrix products.
//
// Each output pixel has a cell, and all cells of a batch lie in one line. The padded input is cut
// by the stride into phases, each with a pixel in every cell. A tap then reads one phase, a fixed
// number of cells on. Neighbouring rows and images share their cells of padding.
#pragma once

#include "cpu/block_product.h"
#include "cpu/convolution_io.h"
#include "kernels/implicit_gemm.h"

namespace fusedet::implicit_gemm {

using namespace convolution;

// The pixels by which reads and writes of images ask ahead.
constexpr int kAhead = kBlock;

// Whether a row of taps fits one step, as a stem's does. It then counts as one tap's channels.
inline bool has_narrow_rows(const Shape& s) {
  return s.columns.taps > 1 && s.columns.taps * s.inputs <= kBlock;
}

class Grid {
 public:
  struct Tap {
    int64_t phase, shift;
  };

  // With `merged`, a row of taps is one tap, and the input's columns are those of the output.
  Grid(const Shape& s, bool merged)
      : inputs(merged ? s.inputs * s.columns.taps : s.inputs),
        batch_(s.batch),
        rows_(s.rows),
        columns_(merged ? Axis{s.columns.y_size, s.columns.y_size, 1, 1, 0, 1} : s.columns),
        height_(cells_along(rows_)),
        width_(cells_along(columns_)) {
    for (int64_t i = 0; i < rows_.taps; ++i) {
      for (int64_t j = 0; j < columns_.taps; ++j) {
        const int64_t down = i * rows_.dilation, across = j * columns_.dilation;
        taps.push_back({down % rows_.stride * columns_.stride + across % columns_.stride,
                        down / rows_.stride * width_ + across / columns_.stride});
      }
    }
  }

  int64_t cells() const { return batch_ * height_ * width_; }
  int64_t phases() const { return rows_.stride * columns_.stride; }
  int64_t reach() const { return taps.back().shift; }

  bool is_read(int64_t phase) const {
    return std::any_of(taps.begin(), taps.end(), [&](Tap tap) { return tap.phase == phase; });
  }

  // These two list the pixel of `count` cells, or -1 where there is none.
  void output_pixels(int64_t first, int64_t count, int64_t* pixels) const {
    list(first, count, {rows_.y_size, 1, 0}, {columns_.y_size, 1, 0}, pixels);
  }

  void input_pixels(int64_t phase, int64_t first, int64_t count, int64_t* pixels) const {
    list(first, count, {rows_.x_size, rows_.stride, phase / columns_.stride - rows_.padding},
         {columns_.x_size, columns_.stride, phase % columns_.stride - columns_.padding}, pixels);
  }

  const int64_t inputs;
  std::vector<Tap> taps;

 private:
  // Cell i of a row or column holds pixel i * step + start, of `size`.
  struct Line {
    int64_t size, step, start;
  };

  static int64_t cells_along(const Axis& a) {
    const int64_t reach = (a.taps - 1) * a.dilation / a.stride;
    return std::max({a.y_size, ceil_div(a.x_size + a.padding, a.stride),
                     a.y_size + reach - a.padding / a.stride});
  }

  void list(int64_t first, int64_t count, Line down, Line across, int64_t* pixels) const {
    std::fill_n(pixels, count, -1);
    const int64_t end = std::min(first + count, cells());
    for (int64_t line = std::max<int64_t>(first, 0) / width_; line * width_ < end; ++line) {
      const int64_t y = line % height_ * down.step + down.start, start = line * width_;
      if (y < 0 || y >= down.size) continue;
      const int64_t row = (line / height_ * down.size + y) * across.size;
      for (int64_t cell = std::max(first, start); cell < std::min(end, start + width_); ++cell) {
        const int64_t x = (cell - start) * across.step + across.start;
        pixels[cell - first] = 0 <= x && x < across.size ? row + x : -1;
      }
    }
  }

  int64_t batch_;
  Axis rows_, columns_;
  int64_t height_, width_;
};

// The products of a chunk's cells with blocks of a filter. Each is written out during the next.
struct Sweep {
  const Pairs* cells;
  const std::vector<int64_t>& offsets;
  const int64_t* pixels;  // of the `count` cells, then kBlock times -1
  int64_t count;
  int64_t begin, end;  // the blocks of channels
  const Pairs* filter;
  int64_t filter_pitch;

  // finish(block, sums, pixels, run) makes a function of a row's number, and passes it to `run`.
  template <typename Finish>
  FUSEDET_INLINE void operator()(const BlockMultiplier& multiply, const Finish& finish) const {
    Block sums[2];
    const int64_t* last_pixels = nullptr;
    int64_t cell = next_pixel(0), block = begin, last_block = 0;
    for (int turn = 0; cell < count || last_pixels; turn ^= 1) {
      const BlockProduct product = {cells + cell, offsets.data(),
                                    filter + (block - begin) * filter_pitch,
                                    cell < count ? int64_t(offsets.size()) : 0, &sums[turn]};
      if (last_pixels) {
        finish(last_block, sums[turn ^ 1], last_pixels,
               [&](const auto& row) FUSEDET_LAMBDA { multiply(product, row); });
      } else {
        multiply(product);
      }
      last_pixels = cell < count ? pixels + cell : nullptr;
      last_block = block;
      if (++block < end) continue;
      block = begin;
      cell = next_pixel(cell + kBlock);
    }
  }

  int64_t next_pixel(int64_t cell) const {
    while (cell < count && pixels[cell] < 0) ++cell;
    return std::min(cell, count);
  }
};

// Calls body(count, count) with the channels in each half of a block: constants, if it is whole.
template <typename Body>
FUSEDET_INLINE void with_counts(int64_t channels, int64_t block, const Body& body) {
  const int64_t left = channels - block * kBlock;
  if (left >= kBlock) return body(kWidth, kWidth);
  body(int(std::min<int64_t>(left, kWidth)), int(std::max<int64_t>(left - kWidth, 0)) % kWidth);
}

// Reads blocks `begin` to `end` of the listed pixels' channels into planes of `pitch` cells. A pair
// holds channels i and i + 16 of its block, and cells without a pixel get zeros.
template <typename Reader>
void stage(const Reader& reader, int64_t channels, int64_t begin, int64_t end,
           const int64_t* pixels, int64_t count, Pairs* planes, int64_t pitch) {
  for (int64_t first = 0; first < count; first += kWidth) {
    const int64_t last = std::min(count, first + kWidth);
    for (int64_t block = begin; block < end; ++block) {
      with_counts(channels, block, [&](int low_count, int high_count) FUSEDET_LAMBDA {
        auto low = reader.at(block * kBlock, low_count);
        auto high = reader.at(block * kBlock + kWidth, high_count);
        Pairs* const plane = planes + (block - begin) * pitch;
        for (int64_t i = first; i < last; ++i) {
          const int64_t pixel = pixels[i];
          plane[i] = pixel < 0 ? Pairs{} : paired(low(pixel), high(pixel));
        }
      });
    }
  }
}

// Stages the input, on a grid whose rows of taps may be merged.
void stage_input(const Shape& shape, const InputReader<BFloat16, kAhead>& input, bool merged,
                 int64_t begin, int64_t end, const int64_t* pixels, int64_t count, Pairs* planes,
                 int64_t pitch);

int64_t backward_workspace(const Shape& shape);
void backward(Context context, const BackwardParams& p);

}  // namespace fusedet::implicit_gemm
