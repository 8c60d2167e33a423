// The products at each of the 36 points, and the filter's spectra that they take.
//
// For bfloat16 images the products are in integers. In bfloat16 they would err 3 times as much as
// a direct convolution.
#pragma once

#include <span>

#include "cpu/panels.h"
#include "cpu/winograd_tiles.h"

namespace fusedet::winograd {

// Spectra have four times a filter's bytes. Those of a larger one are faster to compute again, a
// block at a time, than to read from memory.
inline bool is_stored(int64_t inputs, int64_t outputs) { return inputs * outputs <= 128 * 128; }

// The products of a group of tiles with a panel of the filter.
template <typename M>
struct Results {
  Spectra<M> spectra;
  int64_t tile, tiles, channel, channels;
};

// A filter from `depth` channels to `columns`.
template <typename T>
class Filter {
 public:
  using M = Math<T>;

  static int64_t size(int64_t depth, int64_t columns);
  static void prepare(const FilterParams& p);
  static Filter prepared(const Shape& shape, const void* memory);
  // The filter of the input's gradient. Stored spectra go to `memory`, unless that is null.
  static Filter mirrored(const Shape& shape, const void* filter, M* memory);

  bool is_stored() const { return winograd::is_stored(panels_.depth, panels_.columns); }

  // Multiplies a batch's patches with it, and meanwhile asks for the images. Integers go to
  // `spare`, which may be the patches.
  void apply(Spectra<M> patches, Spectra<M> spare, const Batches::Batch& batch,
             std::span<const Patch> images,
             const std::function<void(const Results<M>&)>& finish) const;

 private:
  Filter(int64_t depth, int64_t columns) : panels_(nullptr, depth, columns) {}

  void take_transposed(const M* panels);
  int64_t blocks() const;
  int64_t point_size() const;
  void transform_row(int64_t panel, int64_t block, int row, M* points) const;
  void store_spectra(M* memory);

  const Panels<M> panels_;  // for its sizes
  // The taps [panel][tap][depth], at these distances.
  const M* taps_ = nullptr;
  int64_t panel_step_ = 0, tap_step_ = 0, depth_step_ = 0;
  const M* spectra_ = nullptr;  // [panel][block of the depth][point]
};

// Adds a batch to its run's share of the filter's gradient. It overwrites the spectra.
template <typename T, typename M = Math<T>>
void add_filter_grad(const Shape& shape, Spectra<M> patches, Spectra<M> tiles,
                     const Batches::Batch& batch, std::span<const Patch> images, M* dfilter);

}  // namespace fusedet::winograd
