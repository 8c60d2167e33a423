// Forward, and the input's gradient. That is a forward convolution of y's gradient too, once for
// each remainder of a pixel by the stride, with the taps that reach such pixels.
#include "cpu/im2col_patches.h"

namespace fusedet::im2col {
namespace {

constexpr int64_t kMaxRuns = 32, kMaxGroupPanels = 12;
// The bytes of a filter that stays in the L2 cache.
constexpr int64_t kCachedFilter = 250'000;

// The products of some cells with a panel, in rows of kPanelColumns values.
template <typename M>
struct Sums {
  int64_t run;
  const int64_t* pixels;
  int64_t rows, column, columns;
  const M* values;
};

template <typename T>
struct Job {
  const Patches& patches;
  const Panels<T>& filter;
  const Source<T>& source;
  std::function<void(const Sums<Math<T>>&)> finish;
  const void* targets[3];  // the images that it touches; may be null
};

// A task takes a run of chunks of cells, and a group of panels. The runs follow the shape alone, so
// any number of threads gives the same bits.
template <typename T, typename M = Math<T>>
void multiply_patches(const Job<T>& job) {
  const auto& [patches, filter, source, finish, targets] = job;
  const int64_t cells = patches.cells(), depth = filter.depth;
  const bool is_cached = filter.size() * int64_t(sizeof(M)) <= kCachedFilter;
  const bool is_dense = patches.target.down.step * patches.target.across.step == 1;
  const int64_t chunk = round_up(ceil_div(cells, ceil_div(cells, is_cached ? 48 : 108)), 6);
  const int64_t chunks = ceil_div(cells, chunk), runs = std::min(chunks, kMaxRuns);
  const int64_t wanted = std::max(ceil_div(filter.count, kMaxGroupPanels),
                                  thread_count() == 1 ? 1 : ceil_div(2 * thread_count(), runs));
  const int64_t group = ceil_div(filter.count, wanted), groups = ceil_div(filter.count, group);
  const int64_t span =
      round_up(ceil_div(depth, std::max<int64_t>(1, ceil_div(depth, kTileColumns))), 4 * kWidth);

  share_tasks(runs * groups, [&] {
    const Tile<T> tile(0, span);
    M* const buffer = scratch<M>(1, group * chunk * kPanelColumns);
    if (depth == 0) std::fill_n(buffer, chunk * kPanelColumns, M(0));
    return [&, tile, buffer](int64_t task) {
      const int64_t run = task / groups, begin = task % groups * group;
      const int64_t end = std::min(filter.count, begin + group);
      int64_t pixels[kTileRows];
      for (int64_t index = run * chunks / runs; index < (run + 1) * chunks / runs; ++index) {
        const int64_t cell = index * chunk, rows = std::min(chunk, cells - cell);
        patches.list(patches.target, cell, rows, pixels);
        for (int64_t k = 0; k == 0 || k < depth; k += std::max<int64_t>(span, 1)) {
          const int64_t values = std::min(span, depth - k);
          const bool is_last = k + span >= depth;
          const int64_t next_k = is_last ? 0 : k + span;
          const Region next = {is_last ? cell + chunk : cell, chunk, next_k,
                               std::min(span, depth - next_k)};
          source.gather(patches, {cell, rows, k, values}, tile);
          for (int64_t row = 0; row < rows && values % kPerWord<T>; ++row)
            tile.data[row * tile.pitch + values] = {};
          for (int64_t panel = begin; panel < end; ++panel) {
            M* const sums = buffer + (span < depth ? panel - begin : 0) * chunk * kPanelColumns;
            Upcoming upcoming;
            for (const void* image : targets) {
              if (!image || !is_last || !is_dense) continue;
              const T* const start = static_cast<const T*>(image) + cell * filter.columns;
              // Few columns are asked for as one range, and a chunk ahead.
              upcoming.add(
                  is_cached && groups == 1
                      ? Patch(start + chunk * filter.columns, chunk * filter.columns)
                            .part(panel, filter.count)
                      : Patch(start + panel * filter.width, rows, filter.width, filter.columns));
            }
            if (!is_cached)
              upcoming.add({panel + 1 < end ? filter.at(panel + 1, k) : filter.at(begin, next_k),
                            span / kPerWord<T> * filter.width});
            source.foresee(upcoming, patches, next, panel - begin, end - begin);
            multiply<T>(filter.product(tile.data, tile.pitch, rows, panel, k, values, sums),
                        upcoming);
            if (is_last)
              finish({run, pixels, rows, panel * filter.width, filter.columns_of(panel), sums});
          }
        }
      }
    };
  });
}

template <typename T, typename Reader>
Source<T> source_of(const Reader& reader, const void* image, const void* other = nullptr) {
  return {[reader](const Patches& patches, Region region, Tile<T> tile) {
            gather(reader, patches, region, tile);
          },
          {image, other}};
}

template <typename T>
Source<T> input_source(const Shape& s, const Input& input) {
  const bool is_narrow =
      s.inputs < kWidth && s.rows.taps * s.columns.taps * s.inputs <= kTileColumns;
  if (is_narrow && s.columns.dilation == 1 && !input.norm.stats) {
    return {[s, x = static_cast<const T*>(input.x)](const Patches&, Region region, Tile<T> tile) {
              gather_narrow(s, x, region, tile);
            },
            {input.x}};
  }
  if (input.act == Activation::kGelu)
    return source_of<T>(InputReader<T, kAhead, true>(input, s.inputs), input.x);
  return source_of<T>(InputReader<T, kAhead>(input, s.inputs), input.x);
}

template <typename T>
Panels<T> panels_of(const Shape& s, const void* memory) {
  return {memory, s.rows.taps * s.columns.taps * s.inputs, s.outputs};
}

template <typename T, typename M = Math<T>>
void forward_as(const ForwardParams& p) {
  const OutputWriter<T, kAhead> output(p);
  GroupSums totals(p.y_stats.stats ? kMaxRuns : 0, p.shape.outputs);
  const auto finish = [&](const Sums<M>& given) {
    const Sums<M> sums = given;
    for_each_vector(sums.columns, [&](int64_t c, int count) FUSEDET_LAMBDA {
      auto write = output.at(sums.column + c, count);
      const auto written = [&](int64_t row) FUSEDET_LAMBDA {
        return write(sums.pixels[row], load(sums.values + row * kPanelColumns + c));
      };
      if (!p.y_stats.stats) {
        for (int64_t row = 0; row < sums.rows; ++row) written(row);
        return;
      }
      Moments<M> moments = {written(0)};
      for (int64_t row = 1; row < sums.rows; ++row) moments.add(written(row));
      moments.add_to(totals.of(sums.run) + sums.column + c, sums.rows);
    });
  };
  multiply_patches<T>({patches_of_input(p.shape),
                       panels_of<T>(p.shape, p.prepared),
                       input_source<T>(p.shape, p.input),
                       finish,
                       {p.y, p.residual}});
  totals.store_stats<M>(p);
}

// The pixels of x whose remainders by the stride are (top, left), and the taps that reach them.
Patches patches_of_grad(const Shape& s, int64_t top, int64_t left, std::vector<int64_t>& taps) {
  const Axis &v = s.rows, &h = s.columns;
  Patches patches = {s.batch,
                     ceil_div(v.x_size - top, v.stride),
                     ceil_div(h.x_size - left, h.stride),
                     s.outputs,
                     {{v.x_size, v.stride, top}, {h.x_size, h.stride, left}},
                     {}};
  for (int64_t tap = v.taps * h.taps - 1; tap >= 0; --tap) {
    const int64_t down = top + v.padding - tap / h.taps * v.dilation;
    const int64_t across = left + h.padding - tap % h.taps * h.dilation;
    if (down % v.stride || across % h.stride) continue;
    patches.taps.push_back({{v.y_size, 1, down / v.stride}, {h.y_size, 1, across / h.stride}});
    taps.push_back(tap);
  }
  return patches;
}

template <typename T, bool kGelu, typename M = Math<T>>
void input_grad(const BackwardParams& p, const Source<T>& grads) {
  const Shape& s = p.shape;
  const InputReader<T, kAhead, kGelu> input(p.input, s.inputs);
  const InputGradWriter<T, kAhead, kGelu> dx(p, input);
  GroupSums totals(p.x_sums ? kMaxRuns : 0, s.inputs);
  const auto finish = [&](const Sums<M>& given) {
    const Sums<M> sums = given;
    for_each_vector(sums.columns, [&](int64_t c, int count) FUSEDET_LAMBDA {
      Vec<M> total = {}, product = {};
      auto write = dx.at(sums.column + c, count, total, product);
      for (int64_t row = 0; row < sums.rows; ++row)
        write(sums.pixels[row], load(sums.values + row * kPanelColumns + c));
      if (p.x_sums) add_sums(totals.of(sums.run) + sums.column + c, total, product);
    });
  };
  for (int64_t top = 0; top < std::min(s.rows.stride, s.rows.x_size); ++top) {
    for (int64_t left = 0; left < std::min(s.columns.stride, s.columns.x_size); ++left) {
      std::vector<int64_t> taps;
      const Patches patches = patches_of_grad(s, top, left, taps);
      const Panels<T> filter(p.workspace, patches.depth(), s.inputs);
      filter.fill([&](int64_t k) {
        const int64_t row = k % s.outputs * s.rows.taps * s.columns.taps + taps[k / s.outputs];
        return static_cast<const M*>(p.filter) + row * s.inputs;
      });
      multiply_patches<T>(
          {patches, filter, grads, finish, {p.dx, p.x_sums ? p.input.x : nullptr, p.added}});
    }
  }
  totals.store_grad_sums<M>(p);
}

template <typename T>
void backward_as(const BackwardParams& p) {
  const Source<T> grads =
      source_of<T>(GradReader<T, kAhead>(p.grad), p.grad.dy, p.grad.sums ? p.grad.x : nullptr);
  if (p.dfilter) filter_grad<T>(p, input_source<T>(p.shape, p.input), grads);
  if (p.dx)
    (p.input.act == Activation::kGelu ? input_grad<T, true> : input_grad<T, false>)(p, grads);
}

int64_t prepared_size(Context context, const Shape& s) {
  return context.dtype == Dtype::kBFloat16 ? panels_of<BFloat16>(s, nullptr).size()
                                           : panels_of<float>(s, nullptr).size();
}

void prepare(Context context, const FilterParams& p) {
  dispatch_without_half(context, [&]<typename T, typename M = Math<T>>(T) {
    const std::vector<M> scales = batch_norm::forward_table<M>(p.folded, p.shape.outputs).scale;
    panels_of<T>(p.shape, p.prepared)
        .fill_transposed(static_cast<const M*>(p.filter), scales.data());
  });
}

void forward(Context context, const ForwardParams& p) {
  dispatch_without_half(context, [&](auto x) { forward_as<decltype(x)>(p); });
}

void backward(Context context, const BackwardParams& p) {
  dispatch_without_half(context, [&](auto x) { backward_as<decltype(x)>(p); });
}

}  // namespace

const Algorithm kAlgorithm = {prepared_size, backward_workspace, prepare, forward, backward};

}  // namespace fusedet::im2col
