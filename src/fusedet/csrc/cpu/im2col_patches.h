// The matrix with a row for each cell of a grid, which holds the pixels under the filter's taps.
#pragma once

#include "cpu/convolution_io.h"
#include "cpu/panels.h"
#include "kernels/im2col.h"

namespace fusedet::im2col {

using namespace convolution;

// The rows that are gathered together, and the pixels by which reads and writes ask ahead.
constexpr int kAhead = 16;
// The most rows and columns of the matrix that a thread holds at once.
constexpr int64_t kTileRows = 128, kTileColumns = 256;

// Gathering writes whole vectors, which may begin before a row and end after it.
template <typename T>
struct Tile {
  int64_t pitch;
  T* data;

  Tile(int slot, int64_t columns)
      : pitch(odd_pitch(ceil_div(columns, kPerWord<T>) + 2 * kWidth) * kPerWord<T>),
        data(scratch<T>(slot, (kTileRows + 1) * pitch) + kWidth * kPerWord<T>) {}
};

// Cell i of a row or column stands for pixel i * step + start, of `size`.
struct Line {
  int64_t size, step, start;
};

struct Placement {
  Line down, across;
};

struct Patches {
  int64_t batch, height, width, channels;
  Placement target;
  std::vector<Placement> taps;

  int64_t cells() const { return batch * height * width; }
  int64_t depth() const { return taps.size() * channels; }

  // The pixel of each of `count` cells, or -1 beyond the image.
  void list(Placement place, int64_t first, int64_t count, int64_t* pixels) const {
    const auto [down, across] = place;
    for (int64_t line = first / width, column = first % width; count > 0; ++line, column = 0) {
      const int64_t y = line % height * down.step + down.start,
                    run = std::min(count, width - column);
      const int64_t row = (line / height * down.size + y) * across.size;
      const uint64_t columns = 0 <= y && y < down.size ? across.size : 0;
      for (int64_t i = 0, x = column * across.step + across.start; i < run; ++i, x += across.step) {
        *pixels++ = uint64_t(x) < columns ? row + x : -1;
      }
      count -= run;
    }
  }
};

inline Patches patches_of_input(const Shape& s) {
  const Axis &v = s.rows, &h = s.columns;
  Patches patches = {s.batch, v.y_size, h.y_size, s.inputs, {{v.y_size, 1, 0}, {h.y_size, 1, 0}},
                     {}};
  for (int64_t i = 0; i < v.taps; ++i) {
    for (int64_t j = 0; j < h.taps; ++j) {
      patches.taps.push_back({{v.x_size, v.stride, i * v.dilation - v.padding},
                              {h.x_size, h.stride, j * h.dilation - h.padding}});
    }
  }
  return patches;
}

// A part of the matrix.
struct Region {
  int64_t row, rows, column, columns;
};

// Where the matrix comes from.
template <typename T>
struct Source {
  std::function<void(const Patches&, Region, Tile<T>)> gather;
  const void* images[2];  // those that it reads; may be null

  // Adds one of several parts of what a region reads. With several taps, the regions of some rows
  // share the pixels that the last tap covers in the rows after them.
  void foresee(Upcoming& upcoming, const Patches& patches, Region region, int64_t part = 0,
               int64_t parts = 1) const {
    if (patches.taps.empty() || region.row >= patches.cells()) return;
    const auto [down, across] = patches.taps.back();
    const int64_t channels = patches.channels, share = down.step * across.step,
                  depth = patches.depth();
    for (const void* image : images) {
      if (!image) continue;
      const T* const start = static_cast<const T*>(image) + region.row * share * channels;
      const int64_t size = region.rows * share * channels,
                    lead = down.start * across.size * channels;
      const Patch read = depth == channels && share == 1
                             ? Patch(start + region.column, region.rows, region.columns, channels)
                             : Patch(start + lead + size + size * region.column / depth,
                                     size * region.columns / depth);
      upcoming.add(read.part(part, parts));
    }
  }
};

template <typename T, typename Reader>
void gather(const Reader& reader, const Patches& patches, Region region, Tile<T> tile) {
  const int64_t channels = patches.channels, stop = region.column + region.columns;
  int64_t pixels[kTileRows];
  for (int64_t tap = region.column / channels; tap * channels < stop; ++tap) {
    patches.list(patches.taps[tap], region.row, region.rows, pixels);
    const int64_t offset = tap * channels - region.column;
    const int64_t begin = std::max<int64_t>(0, -offset) / kWidth * kWidth;
    const int64_t end = std::min(channels, round_up(region.columns - offset, kWidth));
    for (int64_t first = 0; first < region.rows; first += kAhead) {
      const int64_t last = std::min<int64_t>(region.rows, first + kAhead);
      for_each_vector(end - begin, [&](int64_t c, int count) FUSEDET_LAMBDA {
        auto read = reader.at(begin + c, count);
        T* target = tile.data + first * tile.pitch + offset + begin + c;
        for (int64_t row = first; row < last; ++row, target += tile.pitch) {
          store<Subnormals::kMayVanish>(target,
                                        pixels[row] < 0 ? Vec<Math<T>>{} : read(pixels[row]));
        }
      });
    }
  }
}

// The same for a stem, whose few channels make a row of taps one short piece of memory.
template <typename T>
void gather_narrow(const Shape& s, const T* x, Region region, Tile<T> tile) {
  const Axis v = s.rows, h = s.columns;
  const int64_t channels = s.inputs, piece = h.taps * channels, pitch = h.x_size * channels;
  int64_t line = region.row / h.y_size, column = region.row % h.y_size;
  for (int64_t row = 0; row < region.rows; ++line, column = 0) {
    const int64_t run = std::min(region.rows - row, h.y_size - column);
    for (int64_t tap = 0; tap < v.taps; ++tap) {
      const int64_t y = line % v.y_size * v.stride - v.padding + tap * v.dilation;
      const int64_t size = 0 <= y && y < v.x_size ? pitch : 0;
      const T* const source = x + (size ? line / v.y_size * v.x_size + y : 0) * pitch;
      T* target = tile.data + row * tile.pitch + tap * piece;
      int64_t left = (column * h.stride - h.padding) * channels;
      for (int64_t i = 0; i < run; ++i, target += tile.pitch, left += h.stride * channels) {
        if (left >= 0 && left + piece + kWidth <= size) {
          for (int64_t k = 0; k < piece; k += kWidth)
            std::memcpy(target + k, source + left + k, kWidth * sizeof(T));
        } else {
          for (int64_t k = 0; k < piece; ++k)
            target[k] = uint64_t(left + k) < uint64_t(size) ? source[left + k] : T{};
        }
      }
    }
    row += run;
  }
}

int64_t backward_workspace(const Shape& shape);

template <typename T>
void filter_grad(const BackwardParams& p, const Source<T>& inputs, const Source<T>& grads);

}  // namespace fusedet::im2col
