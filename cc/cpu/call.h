// One call of the CPU back end: its workspace, and how its passes are shared out.
#pragma once

#include <array>

#include "cc/core/arena.h"
#include "cc/core/channel.h"
#include "cc/core/groups.h"
#include "cc/core/pooling.h"
#include "cc/core/samples.h"
#include "cc/core/workspace.h"
#include "cc/cpu/parallel.h"
#include "cc/cpu/summers.h"
#include "cc/cpu/targets.h"

namespace fbn::cpu {

// A larger output leaves its core's cache anyway, and fetching its old lines would halve the speed.
inline constexpr size_t kLeastStreamedBytes = size_t{2} << 20;

// In blocks: long enough to pay for starting its streams, and short enough to share out.
inline constexpr int64_t kLeastSpan = 1024;
inline constexpr int64_t kMostSpan = 4096;

template <class Real>
class Call {
 public:
  // A group norm makes one for each of its `samples`.
  Call(const Target& target, const Problem& p, const Execution& on, int64_t samples = 1)
      : kernels_(target.kernels(DtypeOf(p.dtype), target.many_streams)),
        many_streams_(target.many_streams),
        is_large_(samples * TensorBytes(p) >= kLeastStreamedBytes),
        p_(p),
        pool_(on.pool),
        winners_(WinnersProblem(p)),
        whole_(p, many_streams_),
        of_winners_(winners_, many_streams_),
        arena_(on.workspace) {
    partials_ = arena_.Take<double>(PartialValues(p, whole_.parts(), of_winners_.parts()));
    for (void** values : Members(k_)) *values = arena_.Take<Real>(p.channels + kMostLanes);
  }

  size_t workspace_bytes() const { return arena_.bytes(); }

  void Moments(const void* x, const PartialTable<double>& moments) const {
    EachTotal<MomentSums>(SumMoments(p_, x),
                          [&](int64_t c, const Partial& total) { moments.Set(0, c, total); });
  }

  void Forward(const ForwardArgs& args) const {
    SetInputBias(args.input_bias);
    if (p_.training) {
      const Table replicas{args.replica_moments, args.replicas, p_.channels};
      EachTotal<MomentSums>(replicas.values ? replicas : SumMoments(p_, args.x),
                            [&](int64_t c, const Partial& total) { Resolve(args, c, total); });
    } else {
      EachChannel([&](int64_t c) { Set(c, GivenNormalization<Real>(p_, args, c).affine()); });
    }
    if (!args.y && !args.unpooled) return;
    if (HasSamples(p_)) return RunGated(kernels_.gate, args);
    if (!Pools(p_)) return Normalize(p_, args);
    RunPooled(kernels_.pool, args, int64_t{p_.pooling.pooled_height} * p_.pooling.pooled_width);
    if (p_.keeps_unpooled && !WindowsWriteUnpooled(p_))
      Normalize(UnpooledProblem(p_), UnpooledArgs(args));
  }

  // Also stores the parameter gradients, and the sums if `sums` is not null.
  void Sums(const BackwardArgs& args, double* sums) const {
    SetSaved(args);
    if (!sums && !NeedsGradientSums(p_, args)) return;
    const Table replicas{args.replica_sums, args.replicas, p_.channels};
    const auto resolve = [&](int64_t c, Partial total) {
      if (!replicas.values) total.count = ValuesPerChannel(p_);  // See WinnersProblem.
      if (sums) PartialTable<double>{sums, 1, p_.channels}.Set(0, c, total);
      Resolve(args, c, total);
    };
    if (HasSamples(p_) && !replicas.values) {
      EachTotal<GradientSums>(GatedTable<Real>(p_, args), resolve);
    } else {
      EachTotal<GradientSums>(replicas.values ? replicas : SumGradients(args), resolve);
    }
  }

  void SumSamples(const BackwardArgs& args) const {
    SetSaved(args);
    const int64_t elements = Elements(OneSample(p_));
    const bool by_planes = p_.inner > 1;
    const int64_t parts =
        by_planes ? 1 : std::min(CeilDiv(elements, kLeastSpan * kBlock), MostSampleParts(p_));
    const int64_t count = p_.samples * (by_planes ? p_.channels : parts);
    EachRun(count,
            [&](const Span& span) { kernels_.sum_samples(p_, args, k_, parts, partials_, span); });
    const SampleSums<Real> results(p_, args, parts, partials_);
    for (int64_t i = 0; i < results.merges(); ++i) results(i);
  }

  void Backward(const BackwardArgs& args) const {
    Sums(args, nullptr);
    if (HasSamples(p_)) {
      RunGated(kernels_.gated_input_gradient, args);
    } else if (Pools(p_)) {
      const int64_t cells = int64_t{CellsDown(p_.pooling)} * CellsAcross(p_.pooling);
      RunPooled(kernels_.pooled_input_gradient, args, cells);
    } else {
      InputGradient(args);
    }
    if (args.dbias) SumBiasGradient(args);
  }

  // These two do one sample of a group norm. `own` gets its channels' sums, as one part.
  void OfSample(const ForwardArgs& args, const PartialTable<double>& own) const {
    if (p_.replays) return Forward(args);
    Moments(args.x, own);
    ResolveGroups(args, own);
    Normalize(p_, args);
  }

  void OfSample(const BackwardArgs& args, const PartialTable<double>& own) const {
    SetSaved(args);
    EachTotal<GradientSums>(SumGradients(args),
                            [&](int64_t c, const Partial& total) { own.Set(0, c, total); });
    ResolveGroups(args, own);
    InputGradient(args);
  }

 private:
  using Table = PartialTable<const double>;

  static std::array<void**, 6> Members(Coefficients& k) {
    return {&k.mean, &k.gain, &k.bias, &k.slope, &k.constant, &k.input_bias};
  }

  void SetInputBias(const void* bias) const {
    if (!ActivatesInput(p_)) return;
    EachChannel([&](int64_t c) { Set(k_.input_bias, c, LoadOr<Real>(bias, c, 0)); });
  }

  void SetSaved(const BackwardArgs& args) const {
    SetInputBias(args.input_bias);
    EachChannel([&](int64_t c) { Set(c, BackwardChannel<Real>(p_, args, c).affine()); });
  }

  void Normalize(const Problem& p, const ForwardArgs& args) const {
    const bool in_place = args.y == args.x || args.y == args.side_input;
    EachSpan(in_place, [&](const Span& span) { kernels_.normalize(p, args, k_, span); });
  }

  void InputGradient(const BackwardArgs& args) const {
    const bool in_place = args.dx == args.dy || args.dx == args.x;
    EachSpan(in_place, [&](const Span& span) { kernels_.input_gradient(p_, args, k_, span); });
  }

  void SumBiasGradient(const BackwardArgs& args) const {
    EachTotal<MomentSums>(SumMoments(Problem{p_, {}}, args.dx),
                          [&](int64_t c, const Partial& total) {
                            StoreIfWanted<Real>(args.dbias, c, total.count * total.first);
                          });
  }

  Table SumMoments(const Problem& p, const void* x) const {
    return Reduce(whole_, 0, [&] { return MomentSummer<Real>{kernels_, p, x, k_}; });
  }

  Table SumGradients(const BackwardArgs& args) const {
    const auto sum = [&](const Reduction& reduction, int64_t first_part, const Problem& p,
                         const BackwardArgs& own) {
      return Reduce(reduction, first_part,
                    [&] { return GradientSummer<Real>{kernels_, p, own, k_}; });
    };
    const Table table = sum(of_winners_, 0, winners_, WinnersArgs(p_, args));
    return p_.keeps_unpooled ? sum(whole_, table.parts, UnpooledProblem(p_), UnpooledArgs(args))
                             : table;
  }

  // Returns the table with the parts before `first_part` too.
  template <class MakeSummer>
  Table Reduce(const Reduction& reduction, int64_t first_part,
               const MakeSummer& make_summer) const {
    double* const own = partials_ + first_part * 3 * p_.channels;
    ParallelFor(pool_, reduction.tasks(), Elements(p_), [&](int64_t task) {
      auto summer = make_summer();
      reduction.Run(task, {own, reduction.parts(), p_.channels}, summer);
    });
    return {partials_, first_part + reduction.parts(), p_.channels};
  }

  // Merges the parts in order. Calls function(channel, total).
  template <class Sums, class AnyTable, class Function>
  void EachTotal(const AnyTable& table, const Function& function) const {
    ForChannelRuns(pool_, p_.channels, kWorkPerChannel + 8 * table.parts,
                   [&](int64_t begin, int64_t end) {
                     Sums sums[kChannelsPerRun];
                     for (int64_t c = begin; c < end; ++c)
                       sums[c - begin].pivot = PivotOf(table, c);
                     for (int64_t part = 0; part < table.parts; ++part) {
                       for (int64_t c = begin; c < end; ++c)
                         sums[c - begin].Add(table.Get(part, c));
                     }
                     for (int64_t c = begin; c < end; ++c) function(c, sums[c - begin].Finish());
                   });
  }

  template <class Function>
  void EachChannel(const Function& function) const {
    ForChannelRuns(pool_, p_.channels, kWorkPerChannel, [&](int64_t begin, int64_t end) {
      for (int64_t c = begin; c < end; ++c) function(c);
    });
  }

  // Last span first: the sums have just left the tensor's end in the cache.
  template <class Function>
  void EachSpan(bool in_place, const Function& function) const {
    const int64_t elements = Elements(p_);
    const int64_t length =
        std::clamp<int64_t>(elements / kBlock / 64, kLeastSpan, kMostSpan) * kBlock;
    const int64_t spans = CeilDiv(elements, length);
    const bool around_cache = !in_place && is_large_;
    ParallelFor(pool_, spans, elements, [&](int64_t task) {
      const int64_t begin = (spans - 1 - task) * length;
      function(Span{begin, std::min(begin + length, elements), around_cache, many_streams_});
    });
  }

  // Likewise over `count` things that make up x, such as rows.
  template <class Function>
  void EachRun(int64_t count, const Function& function) const {
    if (count == 0 || Elements(p_) == 0) return;
    const int64_t length = CeilDiv(kMostSpan * kBlock, CeilDiv(Elements(p_), count));
    const int64_t spans = CeilDiv(count, length);
    ParallelFor(pool_, spans, Elements(p_), [&](int64_t task) {
      const int64_t begin = (spans - 1 - task) * length;
      function(Span{begin, std::min(begin + length, count), is_large_, many_streams_});
    });
  }

  template <class Kernel, class Args>
  void RunGated(Kernel kernel, const Args& args) const {
    const int64_t rows = p_.inner > 1 ? p_.outer * p_.channels : p_.outer;
    EachRun(rows, [&](const Span& span) { kernel(p_, args, k_, span); });
  }

  // Over an image's windows or its cells.
  template <class Kernel, class Args>
  void RunPooled(Kernel kernel, const Args& args, int64_t per_image) const {
    if (per_image == 0) return;  // No window fits.
    if (p_.pooling.channels_first) return RunPooledPlanes(kernel, args, per_image);
    EachRun(ImageCount(p_) * per_image, [&](const Span& span) { kernel(p_, args, k_, span); });
  }

  // As images of one channel, which is slow. Only a graph that was traced for a GPU asks for it.
  template <class Kernel, class Args>
  void RunPooledPlanes(Kernel kernel, Args args, int64_t per_image) const {
    Problem planes = p_;
    planes.outer = Elements(p_);
    planes.channels = planes.inner = 1;
    planes.pooling.channels_first = 0;
    Advance(WinnersOffset(p_) - WinnersOffset(planes), args.reserve);
    ParallelFor(pool_, ImageCount(p_), Elements(p_), [&](int64_t plane) {
      Coefficients own = k_;
      for (void** values : Members(own)) {
        *values = static_cast<Real*>(*values) + plane % p_.channels;
      }
      kernel(planes, args, own, Span{plane * per_image, (plane + 1) * per_image, false, false});
    });
  }

  void Set(void* values, int64_t channel, Real value) const {
    for (int64_t i = channel; i < p_.channels + kMostLanes; i += p_.channels) {
      static_cast<Real*>(values)[i] = value;
    }
  }

  void Set(int64_t channel, const Affine<Real>& affine) const {
    Set(k_.mean, channel, affine.mean);
    Set(k_.gain, channel, affine.gain);
    Set(k_.bias, channel, affine.bias);
  }

  void Set(int64_t channel, const Correction<Real>& correction) const {
    Set(k_.slope, channel, correction.slope);
    Set(k_.constant, channel, correction.constant);
  }

  template <class Args>
  void Resolve(const Args& args, int64_t channel, const Partial& total) const {
    ResolveChannel<Real>(p_, args, channel, total, [&](const auto& found) { Set(channel, found); });
  }

  template <class Args>
  void ResolveGroups(const Args& args, const PartialTable<double>& own) const {
    const int64_t width = GroupWidth(p_);
    const auto share = [&](int64_t c) { return ShareOfGroup<Real>(args, c, own.Get(0, c)); };
    for (int64_t first = 0; first < p_.channels; first += width) {
      SumsOf<kIsBackward<Args>> sums{share(first).first};
      for (int64_t c = first; c < first + width; ++c) sums.Add(share(c));
      const Partial group = sums.Finish();
      for (int64_t c = first; c < first + width; ++c) {
        ResolveInGroup<Real>(p_, args, c, own.Get(0, c), group,
                             [&](const auto& found) { Set(c, found); });
      }
    }
  }

  Kernels kernels_;
  bool many_streams_;
  bool is_large_;
  const Problem& p_;
  const fbn_thread_pool* pool_;
  Problem winners_;
  Reduction whole_;
  Reduction of_winners_;
  Arena arena_;
  double* partials_;
  Coefficients k_{};
};

}  // namespace fbn::cpu
