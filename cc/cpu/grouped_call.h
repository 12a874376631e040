// A group norm, one sample after the other, so that each second pass finds its sample in the cache.
#pragma once

#include "cc/cpu/call.h"

namespace fbn::cpu {

// The samples are cut into runs, by shape alone. Each run has a workspace, and sums of its own for
// the parameters. Threads share out the runs, or else each sample, and the bits are the same.
template <class Real>
class GroupedCall {
 public:
  GroupedCall(const Target& target, const Problem& p, const Execution& on)
      : target_(target),
        sample_(SampleOfGroups(p)),
        samples_(p.grouping.samples),
        on_(on),
        call_bytes_(Call<Real>(target, sample_, {}).workspace_bytes()),
        runs_(std::min(samples_, std::clamp<int64_t>(kMostBytes / RunBytes(), 1, kMostRuns))),
        arena_(on.workspace),
        calls_(arena_.Take<char>(runs_ * call_bytes_)),
        own_(arena_.Take<double>(runs_ * TableValues())),
        shares_{arena_.Take<double>(runs_ * TableValues()), runs_, p.channels} {}

  size_t workspace_bytes() const { return arena_.bytes(); }

  void Forward(const ForwardArgs& args) const {
    EachSample(args, [](const auto&...) {});
  }

  void Backward(const BackwardArgs& args) const {
    std::fill_n(shares_.values, runs_ * TableValues(), 0.0);
    if (Elements(sample_) > 0) {
      EachSample(args, [&](int64_t run, const BackwardArgs& one, const PartialTable<double>& own) {
        for (int64_t c = 0; c < sample_.channels; ++c) {
          GradientSums sums;
          sums.Add(shares_.Get(run, c));
          sums.Add(ShareOfParameters<Real>(one, c, own.Get(0, c)));
          shares_.Set(run, c, sums.Finish());
        }
      });
    } else if (args.dshift) {
      std::fill_n(static_cast<Real*>(args.dshift), samples_ * sample_.channels, Real{0});
    }
    for (int64_t c = 0; c < sample_.channels; ++c) {
      GradientSums total;
      for (int64_t run = 0; run < runs_; ++run) total.Add(shares_.Get(run, c));
      StoreIfWanted<Real>(args.doffset, c, total.first);
      StoreIfWanted<Real>(args.dscale, c, total.second);
    }
  }

 private:
  static constexpr int64_t kMostRuns = 64;
  static constexpr int64_t kMostBytes = 8 << 20;

  int64_t TableValues() const { return 3 * sample_.channels; }
  int64_t RunBytes() const { return call_bytes_ + 2 * TableValues() * int64_t{sizeof(double)}; }

  // Calls after(its run, its args, its channels' sums) for each.
  template <class Args, class After>
  void EachSample(const Args& args, const After& after) const {
    const int64_t work = Elements(sample_) + kWorkPerChannel * sample_.channels;
    const bool shares_runs = runs_ >= ThreadsFor(on_.pool, work);
    ParallelFor(shares_runs ? on_.pool : nullptr, runs_, samples_ * work, [&](int64_t run) {
      Execution on = on_;
      on.workspace = calls_ + run * call_bytes_;
      if (shares_runs) on.pool = nullptr;
      const Call<Real> call(target_, sample_, on, samples_);
      const PartialTable<double> own{own_ + run * TableValues(), 1, sample_.channels};
      for (int64_t i = run * samples_ / runs_; i < (run + 1) * samples_ / runs_; ++i) {
        const Args one = ArgsOfSample(sample_, args, i);
        call.OfSample(one, own);
        after(run, one, own);
      }
    });
  }

  const Target& target_;
  Problem sample_;
  int64_t samples_;
  const Execution& on_;
  int64_t call_bytes_;
  int64_t runs_;
  Arena arena_;
  char* calls_;
  double* own_;
  PartialTable<double> shares_;
};

}  // namespace fbn::cpu
