// ConvE's layers, for the CPU. A row holds its channels end to end, as torch flattens them.
#pragma once

#include "common/kernels.h"

namespace kgfast {

// x = dropout(x). The same call computes the backward pass.
void drop(Launch launch, Output x, Dropout dropout);

// A row of `images` is an image of this `width`. Each row of `filters` is 3 by 3 and makes one
// output channel, without padding.
struct Convolution {
  Input images;
  Index width;
  Input filters;
};
void convolve(Launch launch, Convolution layer, Vector<const float> bias, Output out);
void convolve_backward(Launch launch, Convolution layer, Input d_out, Output d_images,
                       Output d_filters, Vector<float> d_bias);

// Each vector has one value per channel. With `is_training`, the forward pass writes the batch's
// own `mean` and biased `variance`; without, it reads them.
struct BatchNorm {
  Input x;
  Vector<const float> weight, bias;
  Vector<float> mean, variance;
  bool is_training;
  float epsilon;
  bool has_relu;
  Dropout channels;  // applied last; needs `has_relu`
};
void batch_norm(Launch launch, BatchNorm layer, Output out);
// Turns the gradient of `out` into that of x, in place.
void batch_norm_backward(Launch launch, BatchNorm layer, Input out, Output gradient,
                         Vector<float> d_weight, Vector<float> d_bias);

}  // namespace kgfast
