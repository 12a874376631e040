// The per-channel work around a cuDNN call, as one function that a kernel can run.
#pragma once

#include "cc/core/channel.h"

namespace fbn::cudnn {

struct ChannelStep {
  enum Kind {
    kFillConstants,    // Writes `first` as zeros and `second` as ones.
    kStoreStatistics,  // From cuDNN's mean in `first` and its inverse variance in `second`.
  };

  Kind kind;
  Problem p;
  ForwardArgs args;
  void* first;
  void* second;

  FBN_HOST_DEVICE void operator()(int64_t channel) const {
    p.dtype == FBN_FLOAT64 ? Run<double>(channel) : Run<float>(channel);
  }

  template <class Real>
  FBN_HOST_DEVICE void Run(int64_t c) const {
    if (kind == kFillConstants) {
      StoreIfWanted<Real>(first, c, 0);
      StoreIfWanted<Real>(second, c, 1);
      return;
    }
    // cuDNN's own running statistics differ by version, always carry Bessel's correction, are NaN
    // for one sample, and are lost to a single bad batch. Its saved ones are the same everywhere.
    const auto count = static_cast<double>(ValuesPerChannel(p));
    const double mean = static_cast<const Real*>(first)[c];
    const double inv_variance = static_cast<const Real*>(second)[c];
    const InvVarianceToVariance to_variance{p.epsilon, p.bessel ? BesselCorrection(count) : 1};
    ForwardChannel<Real>(args, c).StoreRunning(p, args, mean,
                                               count == 1 ? 0 : to_variance(inv_variance));
    StoreIfWanted<Real>(args.saved_mean, c, mean);
    StoreIfWanted<Real>(args.saved_inv_variance, c, inv_variance);
  }
};

}  // namespace fbn::cudnn
