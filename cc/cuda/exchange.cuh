// Merges one slice's partial sums among the blocks that share it, with no barrier: a mailbox
// starts as a NaN that no message has, and its readers wait for it to change. Only a cooperative
// launch, whose blocks all run at once, may use this.
//
// With few parts, every block merges every channel. With many, that floods L2 with reads of the
// same lines, so one warp of one block merges each channel and posts its coefficients.
#pragma once

#include "cc/cuda/block_sums.cuh"

namespace fbn::cuda {

class Exchange {
 public:
  // `workspace` becomes [channels, parts + 1] mailboxes.
  FBN_DEVICE Exchange(const RingPlan& plan, int part, double* workspace)
      : t_(plan.tiling),
        delegates_(plan.delegates),
        part_(part),
        mailboxes_(reinterpret_cast<Mailbox*>(workspace)) {}

  FBN_DEVICE bool delegates() const { return delegates_; }

  // The channel, within the slice, that this thread helps to merge. May be past the last.
  FBN_DEVICE int MergedChannel() const {
    return delegates_ ? part_ + threadIdx.x / kWarp * t_.parts : TeamChannel();
  }
  FBN_DEVICE int Member() const { return threadIdx.x & (Members() - 1); }

  // A block barrier must lie between this and Send, and a grid barrier before any other use.
  FBN_DEVICE void Clear(int channel) const {
    At(channel, part_) = {kEmpty, kEmpty};
    if (part_ == 0) At(channel, t_.parts) = {kEmpty, kEmpty};
  }

  FBN_DEVICE void Send(int channel, const Partial& partial) const {
    Write(At(channel, part_), __double_as_longlong(partial.first),
          __double_as_longlong(partial.second));
  }

  // Whole warps call it, each thread with its MergedChannel, if that exists.
  template <class Sums>
  FBN_DEVICE Partial Merge(int channel, bool exists) const {
    const int values_per_unit = t_.planar ? t_.vector : 1;
    Sums sums;
#pragma unroll 1
    for (int first = 0; first < t_.parts; first += kBatch * Members()) {
      const auto sender = [&](int i) { return first + i * Members() + Member(); };
      const auto expects = [&](int i) { return exists && sender(i) < t_.parts; };
      Mailbox mail[kBatch] = {};
      bool waiting;
      do {
        waiting = false;
        FBN_UNROLLED(i, kBatch) {
          if (expects(i)) mail[i] = Read(At(channel, sender(i)));
        }
        FBN_UNROLLED(i, kBatch) waiting |= IsEmpty(mail[i]);
      } while (waiting);
      if (first == 0)
        sums.pivot = __longlong_as_double(__shfl_sync(kAllLanes, mail[0].x, 0, Members()));
      FBN_UNROLLED(i, kBatch) {
        if (!expects(i)) break;
        const int count = t_.UnitsIn(sender(i)) * values_per_unit;
        sums.Add({static_cast<double>(count), __longlong_as_double(mail[i].x),
                  __longlong_as_double(mail[i].y)});
      }
    }
    delegates_ ? AddAcrossLanes<kWarp>(sums) : AddAcrossLanes<kTeam>(sums);
    return sums.Finish();
  }

  template <class Coefficients>
  FBN_DEVICE void Post(int channel, const Coefficients& coefficients) const {
    Mailbox mail{};
    memcpy(&mail, &coefficients, sizeof(coefficients));
    Write(At(channel, t_.parts), mail.x, mail.y);
  }

  template <class Coefficients>
  FBN_DEVICE Coefficients Collect(int channel) const {
    Mailbox mail;
    do {
      mail = Read(At(channel, t_.parts));
    } while (IsEmpty(mail));
    Coefficients coefficients;
    memcpy(&coefficients, &mail, sizeof(coefficients));
    return coefficients;
  }

 private:
  using Mailbox = longlong2;
  static constexpr long long kEmpty = -1;
  static constexpr int kBatch = 3;

  FBN_DEVICE int Members() const { return delegates_ ? kWarp : kTeam; }

  FBN_DEVICE Mailbox& At(int channel, int part) const {
    return mailboxes_[int64_t{channel} * (t_.parts + 1) + part];
  }

  static FBN_DEVICE bool IsEmpty(const Mailbox& mail) {
    return mail.x == kEmpty || mail.y == kEmpty;
  }

  static FBN_DEVICE void Write(Mailbox& to, long long x, long long y) {
    // Still NaN, as a double or as two floats.
    const auto distinct = [](long long bits) { return bits == kEmpty ? kEmpty - 1 : bits; };
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(&to), "l"(distinct(x)),
                 "l"(distinct(y))
                 : "memory");
  }

  static FBN_DEVICE Mailbox Read(const Mailbox& from) {
    Mailbox mail;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(mail.x), "=l"(mail.y)
                 : "l"(&from)
                 : "memory");
    return mail;
  }

  const Tiling& t_;
  bool delegates_;
  int part_;
  Mailbox* mailboxes_;
};

}  // namespace fbn::cuda
