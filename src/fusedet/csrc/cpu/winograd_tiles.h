// How images are cut into tiles, and where the transformed tiles are kept.
#pragma once

#include "cpu/convolution_io.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/winograd_transforms.h"
#include "kernels/winograd.h"

namespace fusedet::winograd {

using namespace convolution;

// A square of pixels, which may reach beyond its image.
template <int kSide>
struct Window {
  int64_t corner, width;         // the index of the first pixel, and the image's width
  int top, bottom, left, right;  // the part that lies inside

  Window(const Shape& shape, int64_t tile) : width(shape.columns.x_size) {
    const int64_t height = shape.rows.x_size;
    constexpr int kMargin = (kSide - kTile) / 2;
    const int64_t across = ceil_div(width, kTile), down = ceil_div(height, kTile);
    const int64_t y = tile / across % down * kTile - kMargin, x = tile % across * kTile - kMargin;
    corner = (tile / (across * down) * height + y) * width + x;
    top = y < 0;
    left = x < 0;
    bottom = int(std::min<int64_t>(kSide, height - y));
    right = int(std::min<int64_t>(kSide, width - x));
  }

  int size() const { return (bottom - top) * (right - left); }

  // Calls body(row, column, pixel) inside the image.
  template <typename Body>
  FUSEDET_INLINE void for_each(const Body& body) const {
    for (int i = top; i < bottom; ++i) {
      if (right - left == kSide) {
#pragma GCC unroll 6
        for (int j = 0; j < kSide; ++j) body(i, j, corner + i * width + j);
      } else {
#pragma GCC unroll 1
        for (int j = left; j < right; ++j) body(i, j, corner + i * width + j);
      }
    }
  }

  // A row of read(pixel) inside the image, and of 0 beyond it.
  template <typename M, typename Read>
  FUSEDET_INLINE Line<M, kSide> row(int i, const Read& read) const {
    if (i < top || i >= bottom) return {};
    return line_of<M, kSide>([&](int j) FUSEDET_LAMBDA {
      return left <= j && j < right ? read(corner + i * width + j) : Vec<M>{};
    });
  }
};

// One matrix [rows, channels] for each of the 36 points, with a last row for its scales.
template <typename M>
struct Spectra {
  M* data;
  int64_t pitch, plane;

  Spectra(const void* memory, int64_t rows, int64_t channels)
      : data(static_cast<M*>(const_cast<void*>(memory))),
        pitch(odd_pitch(channels)),
        plane(odd_pitch((rows + 1) * pitch)) {}

  static int64_t size(int64_t rows, int64_t channels) {
    return kPoints * odd_pitch((rows + 1) * odd_pitch(channels));
  }

  M* matrix(int point) const { return data + point * plane; }
  M* scales(int point) const { return matrix(point + 1) - pitch; }
  M* end() const { return matrix(kPoints); }

  template <typename Transform, size_t kSize, typename Read>
  FUSEDET_INLINE void put(int64_t row, int64_t c, const Read& read_row) const {
    transform<Transform, M, kSize>(read_row, [first = data + row * pitch + c, plane = plane](
                                                 int i, int j, const Vec<M>& value) FUSEDET_LAMBDA {
      M* place = first + (i * kPatch + j) * plane;
      __builtin_prefetch(place + kAhead, 1, 3);
      store(place, value);
    });
  }

  template <typename Transform, size_t kSize>
  FUSEDET_INLINE void take(int64_t row, int64_t c, Square<M, kSize>& values) const {
    transform<Transform, M, kPatch>(
        [first = data + row * pitch + c, plane = plane](int i) FUSEDET_LAMBDA {
          return line_of<M, kPatch>(
              [&](int j) FUSEDET_LAMBDA { return load(first + (i * kPatch + j) * plane); });
        },
        [&](int i, int j, const Vec<M>& value) FUSEDET_LAMBDA { values[i][j] = value; });
  }

 private:
  // 36 streams are more than the hardware follows by itself.
  static constexpr int kAhead = 2 * kWidth;
};

// The tiles go through the transforms and the products a batch at a time, which keeps the spectra
// in the cache. The split depends on the shape alone, so any number of threads gives the same bits.
class Batches {
 public:
  // A group of tiles goes to one thread, and has its own partial sums.
  static constexpr int64_t kGroup = 6;

  // A run has at least `run_tiles` tiles, and its own sums.
  Batches(const Shape& shape, int64_t most, int64_t run_tiles)
      : height_(shape.rows.x_size),
        width_(shape.columns.x_size),
        tiles_(shape.batch * ceil_div(height_, kTile) * ceil_div(width_, kTile)),
        capacity_(std::min(
            most,
            round_up(ceil_div(tiles_, tiles_ > most ? round_up(ceil_div(tiles_, most), 2) : 1),
                     kGroup))),
        count_(ceil_div(tiles_, capacity_)),
        runs_(std::clamp<int64_t>(std::min(count_, tiles_ / run_tiles) / 2 * 2, 1, kMostRuns)) {}

  int64_t capacity() const { return capacity_; }
  int64_t runs() const { return runs_; }
  int64_t groups() const { return runs_ * ceil_div(capacity_, kGroup); }

  struct Batch {
    int64_t first, count, run, first_group, threads;
    bool starts_run, ends_run;
  };

  // Calls body(batch). Passing spectra between cores is slow, so a thread takes whole runs if there
  // are enough, and all work on one batch only if not.
  template <typename Body>
  void for_each(const Body& body) const {
    const bool by_runs = 3 * round_up(runs_, thread_count()) <= 4 * runs_;
    const auto take = [&](int64_t first_run, int64_t end_run) {
      for (int64_t run = first_run; run < end_run; ++run) {
        const int64_t begin = run * count_ / runs_, end = (run + 1) * count_ / runs_;
        for (int64_t i = begin; i < end; ++i) {
          body(Batch{i * capacity_, std::min(capacity_, tiles_ - i * capacity_), run,
                     run * (groups() / runs_), by_runs ? 1 : thread_count(), i == begin,
                     i + 1 == end});
        }
      }
    };
    by_runs ? parallel_for(runs_, 1, take) : take(0, runs_);
  }

  // Calls body(group, first row, end row) over a batch of `count` tiles, on all threads.
  template <typename Body>
  static void for_each_group(int64_t count, const Body& body) {
    parallel_for(ceil_div(count, kGroup), 1, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        body(group, group * kGroup, std::min(count, (group + 1) * kGroup));
      }
    });
  }

  // The rows of an image that the batch from tile `first` on is the first to cover.
  template <typename T>
  Patch rows_of(const void* image, int64_t channels, int64_t first) const {
    const auto pixels_before = [&](int64_t tile) {
      const int64_t line = ceil_div(std::min(tile, tiles_), ceil_div(width_, kTile)),
                    lines = ceil_div(height_, kTile);
      return (line / lines * height_ + line % lines * kTile) * width_;
    };
    const int64_t begin = pixels_before(first), end = pixels_before(first + capacity_);
    return image ? Patch(static_cast<const T*>(image) + begin * channels, (end - begin) * channels)
                 : Patch();
  }

 private:
  static constexpr int64_t kMostRuns = 16;

  int64_t height_, width_, tiles_, capacity_, count_, runs_;
};

}  // namespace fusedet::winograd
