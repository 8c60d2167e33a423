// A task takes a band of an image's rows. For one panel of the hidden channels at a time, it keeps
// only the expanded rows that the depthwise filter covers, and adds their projection to the band.
#include "kernels/inverted_block.h"

#include "cpu/panels.h"
#include "cpu/planewise_strip.h"

namespace fusedet::inverted_block {
namespace {

using namespace planewise;

// The bytes of a band's inputs and sums, and the pixels that are projected together.
constexpr int64_t kBandBytes = 400'000, kProjectedPixels = 48;

template <int kTaps, int kStride, typename T, typename M>
void depthwise_row(const M* const* lines, const M* weights, const M* bias, Bounds<M> bounds,
                   int64_t channels, int64_t count, T* results) {
  for (int64_t x = 0; x < count; x += kStrip) {
    for (int64_t c = 0; c < channels; c += kWidth) {
      const Vec<M> shift = load(bias + c);
      T* const target = results + x * kPanelColumns + c;
      correlate_strip<kTaps, kStride, kPanelColumns>(
          lines, x * kStride * kPanelColumns + c, weights + c * kTaps * kTaps,
          [&](int i, const Vec<M>& sum) FUSEDET_LAMBDA {
            store<Subnormals::kMayVanish>(target + i * kPanelColumns, bounds(sum + shift));
          });
    }
  }
}

template <typename M>
std::vector<M> folded_bias(const Layer& layer, int64_t channels) {
  AffineTable<M> table = batch_norm::forward_table<M>(layer.folded, channels);
  for (int64_t c = 0; c < channels; ++c) table.shift[c] -= table.mean[c] * table.scale[c];
  return table.shift;
}

template <typename T>
class Block {
 public:
  using M = Math<T>;

  explicit Block(const Params& p)
      : p_(p),
        v_(p.shape.rows),
        h_(p.shape.columns),
        expand_(p.expand.prepared, p.inputs, p.shape.outputs),
        project_(p.project.prepared, p.shape.outputs, p.outputs),
        expand_bias_(folded_bias<M>(p.expand, p.shape.outputs)),
        depthwise_bias_(folded_bias<M>(p.depthwise, p.shape.outputs)),
        bounds_(bounds_of<M>(p.hidden_act)),
        output_(p.y, p.outputs, p.project.folded, p.adds_input ? p.x : nullptr, p.act),
        line_(std::max(padded_width(h_), h_.padding + h_.x_size) * kPanelColumns) {}

  void run(int64_t image, int64_t top, int64_t bottom) const {
    const int64_t width = h_.y_size, pixels = (bottom - top) * width,
                  rows_at_once = ceil_div(kProjectedPixels, width);
    const int64_t first_pixel = (image * v_.y_size + top) * width;
    M* const ring = scratch<M>(0, (v_.taps + 1) * line_);  // Its last line stays zero.
    T* const hidden = scratch<T>(1, (rows_at_once * width + kStrip) * kPanelColumns);
    M* const sums = scratch<M>(2, project_.count * pixels * kPanelColumns);
    for (M* line = ring; line < ring + v_.taps * line_; line += line_) {
      std::fill_n(line, h_.padding * kPanelColumns, M(0));
      std::fill(line + (h_.padding + h_.x_size) * kPanelColumns, line + line_, M(0));
    }
    std::fill_n(ring + v_.taps * line_, line_, M(0));
    const auto convolve = for_geometry(
        h_, []<int kTaps, int kStride> { return &depthwise_row<kTaps, kStride, T, M>; });
    for (int64_t panel = 0; panel < expand_.count; ++panel) {
      const int64_t c = panel * expand_.width, channels = expand_.columns_of(panel);
      int64_t next_row = 0, waiting = 0;
      for (int64_t y = top; y < bottom; ++y) {
        const M* lines[kMostTaps];
        for (int64_t k = 0, row = y * v_.stride - v_.padding; k < v_.taps; ++k, ++row) {
          const bool is_inside = 0 <= row && row < v_.x_size;
          M* const line = ring + (is_inside ? row % v_.taps : v_.taps) * line_;
          if (is_inside && row >= next_row) {
            expand_row(image * v_.x_size + row, panel, line + h_.padding * kPanelColumns);
            next_row = row + 1;
          }
          lines[k] = line;
        }
        convolve(lines, static_cast<const M*>(p_.depthwise.prepared) + c * v_.taps * h_.taps,
                 &depthwise_bias_[c], bounds_, channels, width, hidden + waiting * kPanelColumns);
        waiting += width;
        if (waiting < rows_at_once * width && y + 1 < bottom) continue;
        const int64_t done = (y + 1 - top) * width - waiting;
        const bool is_last = panel + 1 == expand_.count;
        for (int64_t part = 0; part < project_.count; ++part) {
          // With one panel, nothing has to wait for the next.
          M* const own = sums + (expand_.count > 1 ? part * pixels + done : 0) * kPanelColumns;
          Upcoming upcoming;
          if (is_last) {
            upcoming.add(Patch(output_.y.data + (first_pixel + done + waiting) * p_.outputs,
                               waiting * p_.outputs)
                             .part(part, project_.count));
          } else {  // The next panel's filters are asked for along the whole band.
            const auto share = [&](Patch patch) {
              return patch.part((y - top) / rows_at_once, ceil_div(bottom - top, rows_at_once));
            };
            upcoming.add(
                share({project_.at(part, c + channels), channels / kPerWord<T> * project_.width}));
            if (expand_.data && part == 0)
              upcoming.add(share({expand_.at(panel + 1, 0), expand_.words * expand_.width}));
          }
          multiply<T>(project_.product(hidden, kPanelColumns, waiting, part, c, channels, own),
                      upcoming);
          if (is_last) write(own, first_pixel + done, waiting, part);
        }
        waiting = 0;
      }
    }
  }

 private:
  void expand_row(int64_t row, int64_t panel, M* line) const {
    const int64_t width = h_.x_size, inputs = p_.inputs, c = panel * expand_.width;
    const T* const x = static_cast<const T*>(p_.x) + row * width * inputs;
    if (expand_.data) {
      Product<M> product = expand_.product(x, inputs, width, panel, 0, inputs, line);
      product.bias = &expand_bias_[c];
      product.bounds = bounds_;
      Upcoming upcoming;
      if (panel == 0) upcoming.add({x + width * inputs, width * inputs});
      return multiply<T>(product, upcoming);
    }
    for (int64_t i = 0, channels = expand_.columns_of(panel); i < width; ++i) {
      for_each_vector(channels, [&](int64_t j, int count) FUSEDET_LAMBDA {
        __builtin_prefetch(x + (i + width) * inputs + c + j, 0, 2);
        store(line + i * kPanelColumns + j, load(x + i * inputs + c + j, count));
      });
    }
  }

  void write(const M* sums, int64_t first, int64_t pixels, int64_t part) const {
    for_each_vector(project_.columns_of(part), [&](int64_t c, int count) FUSEDET_LAMBDA {
      auto write_pixel = output_.at(part * project_.width + c, count);
      for (int64_t i = 0; i < pixels; ++i)
        write_pixel(first + i, load(sums + i * kPanelColumns + c));
    });
  }

  const Params& p_;
  const Axis v_, h_;
  const Panels<T> expand_, project_;
  const std::vector<M> expand_bias_, depthwise_bias_;
  const Bounds<M> bounds_;
  const OutputWriter<T, 0> output_;
  const int64_t line_;
};

}  // namespace

// No output depends on how the rows are divided.
void infer(Context context, const Params& p) {
  const auto& [batch, inputs, hidden, v, h] = p.shape;
  const int64_t row_bytes = sizeof(float) * (h.y_size * p.outputs + v.stride * h.x_size * p.inputs);
  const int64_t wanted =
      round_up(ceil_div(v.y_size * row_bytes, kBandBytes), ceil_div(thread_count(), batch));
  const int64_t bands = std::min(v.y_size, wanted);
  dispatch_without_half(context, [&](auto element) {
    const Block<decltype(element)> block(p);
    const int64_t rows = p.shape.rows.y_size;
    share_tasks(p.shape.batch * bands, [&] {
      return [&](int64_t task) {
        block.run(task / bands, task % bands * rows / bands, (task % bands + 1) * rows / bands);
      };
    });
  });
}

}  // namespace fusedet::inverted_block
