#include <vector>

#include "common/conve_kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

constexpr int kTaps = 9;

// One image's nine shifted copies, which make each channel a sum of whole vectors.
class Patches {
 public:
  explicit Patches(Convolution layer)
      : width_(layer.width),
        lines_(layer.images.columns / width_ - 2),
        size(lines_ * (width_ - 2)),
        taps(buffer_.matrix(kTaps, size)) {}

  void read(const float* image) const {
    for_each_segment(
        [=](float* tap, Index offset, Index n) { store(tap, load(image + offset, n), n); });
  }

  void add_to(float* image) const {
    for_each_segment([=](const float* tap, Index offset, Index n) {
      store(image + offset, load(image + offset, n) + load(tap, n), n);
    });
  }

 private:
  template <class Body>
  void for_each_segment(Body body) const {
    for (int tap = 0; tap < kTaps; ++tap) {
      for (Index line = 0; line < lines_; ++line) {
        for_each_vector(width_ - 2, [&](Index i, Index n) {
          body(taps[tap] + line * (width_ - 2) + i, (line + tap / 3) * width_ + tap % 3 + i, n);
        });
      }
    }
  }

  Buffer buffer_;
  const Index width_, lines_;

 public:
  const Index size;
  const Output taps;
};

}  // namespace

void convolve(Launch launch, Convolution layer, Vector<const float> bias, Output out) {
  const Index parts = count_parts(launch, out.rows * out.columns);
  parallel_parts(launch, parts, [&](Index part) {
    const Patches patches(layer);
    const Output taps = patches.taps;
    const Span rows = split_range(out.rows, part, parts);
    for (Index row = rows.begin; row < rows.end; ++row) {
      patches.read(layer.images[row]);
      for (Index channel = 0; channel < bias.size; ++channel) {
        Floats filter[kTaps];
        for (int tap = 0; tap < kTaps; ++tap) filter[tap] = splat(layer.filters[channel][tap]);
        const Floats start = splat(bias[channel]);
        float* to = out[row] + channel * patches.size;
        for_each_vector(patches.size, [&](Index i, Index n) {
          Floats sum = start;
          for (int tap = 0; tap < kTaps; ++tap) sum += filter[tap] * load(taps[tap] + i, n);
          store(to + i, sum, n);
        });
      }
    }
  });
}

void convolve_backward(Launch launch, Convolution layer, Input d_out, Output d_images,
                       Output d_filters, Vector<float> d_bias) {
  const Index parts = count_parts(launch, d_out.rows * d_out.columns), channels = d_bias.size;
  struct Sums {
    Floats taps[kTaps], bias;
  };
  std::vector<Sums> sums(parts * channels, Sums{});
  parallel_parts(launch, parts, [&](Index part) {
    const Patches patches(layer), d_patches(layer);
    const Output taps = patches.taps, d_taps = d_patches.taps;
    const Index size = patches.size;
    const Span rows = split_range(d_out.rows, part, parts);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* gradients = d_out[row];
      patches.read(layer.images[row]);
      for (Index channel = 0; channel < channels; ++channel) {
        Sums channel_sums = sums[part * channels + channel];
        for_each_vector(size, [&](Index i, Index n) {
          const Floats upstream = load(gradients + channel * size + i, n);
          for (int tap = 0; tap < kTaps; ++tap)
            channel_sums.taps[tap] += upstream * load(taps[tap] + i, n);
          channel_sums.bias += upstream;
        });
        sums[part * channels + channel] = channel_sums;
      }
      for_each_vector(size, [&](Index i, Index n) {
        Floats tap_gradients[kTaps] = {};
        for (Index channel = 0; channel < channels; ++channel) {
          const Floats upstream = load(gradients + channel * size + i, n);
          for (int tap = 0; tap < kTaps; ++tap)
            tap_gradients[tap] += upstream * layer.filters[channel][tap];
        }
        for (int tap = 0; tap < kTaps; ++tap) store(d_taps[tap] + i, tap_gradients[tap], n);
      });
      std::memset(d_images[row], 0, d_images.columns * sizeof(float));
      d_patches.add_to(d_images[row]);
    }
  });
  for (Index channel = 0; channel < channels; ++channel) {
    Sums all{};
    for (Index part = 0; part < parts; ++part) {
      const Sums& channel_sums = sums[part * channels + channel];
      for (int tap = 0; tap < kTaps; ++tap) all.taps[tap] += channel_sums.taps[tap];
      all.bias += channel_sums.bias;
    }
    for (int tap = 0; tap < kTaps; ++tap) d_filters[channel][tap] = sum_lanes(all.taps[tap]);
    d_bias[channel] = sum_lanes(all.bias);
  }
}

}  // namespace kgfast
