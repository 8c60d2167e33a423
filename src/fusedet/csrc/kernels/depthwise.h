// The kernels of depthwise_conv2d, which cpu/ and cuda/ each implement.
//
// x is [batch, in.rows, in.columns, channels] and y [batch, out.rows, out.columns, channels *
// multiplier]. The filter is [channels * multiplier, taps]. All are dense, and of the context's
// type.
#pragma once

#include <initializer_list>

#include "kernels/common.h"

namespace fusedet::depthwise {

// Output i reads the inputs i * stride - padding + k * dilation, for k below `taps`.
struct Axis {
  int64_t in, out;
  int taps, stride, padding, dilation;
};

struct Geometry {
  int64_t batch, channels;
  int multiplier;
  Axis rows, columns;

  FUSEDET_INLINE int64_t outputs() const { return channels * multiplier; }
  FUSEDET_INLINE int taps() const { return rows.taps * columns.taps; }
};

struct ForwardParams {
  Geometry shape;
  const void* x;
  const void* filter;
  const void* bias;  // may be null
  void* y;
};

struct GradInputParams {
  Geometry shape;
  const void* dy;
  const void* filter;
  void* dx;
};

struct GradFilterParams {
  Geometry shape;
  const void* dy;
  const void* x;
  void* workspace;
  void* dfilter;
};

// The values of type Math<T> that grad_filter() needs as its workspace.
int64_t workspace_size(const Geometry& shape);

void forward(Context context, const ForwardParams& p);
void grad_input(Context context, const GradInputParams& p);
void grad_filter(Context context, const GradFilterParams& p);

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls body(Constant<size>{}, Constant<stride>{}) if there is a tuned kernel for this geometry.
template <typename Body>
bool dispatch_tuned(const Geometry& shape, const Body& body) {
  const auto attempt = [&](auto size, auto stride) {
    for (const Axis& axis : {shape.rows, shape.columns}) {
      if (axis.taps != size || axis.stride != stride || axis.dilation != 1) return false;
    }
    body(size, stride);
    return true;
  };
  return attempt(Constant<3>{}, Constant<1>{}) || attempt(Constant<3>{}, Constant<2>{}) ||
         attempt(Constant<5>{}, Constant<1>{}) || attempt(Constant<5>{}, Constant<2>{});
}

}  // namespace fusedet::depthwise
