// Merges one slice's partial sums among the blocks that share it, with no barrier: a mailbox
// starts as a NaN that no sum has, and its readers wait for it to change. Only a cooperative
// launch, whose blocks all run at once, may use this.
#pragma once

#include "cc/cuda/block_sums.cuh"

namespace fbn::cuda {

class Exchange {
 public:
  // `workspace` becomes [parts, channels] mailboxes.
  FBN_DEVICE Exchange(const Problem& p, const Tiling& t, double* workspace)
      : channels_(p.channels), t_(t), mailboxes_(reinterpret_cast<Mailbox*>(workspace)) {}

  // A grid barrier must lie between this and any Merge.
  FBN_DEVICE void Clear(int part, int64_t channel) const { At(part, channel) = {kEmpty, kEmpty}; }

  // Every thread calls it, with its team's channel, if there is one.
  template <class Sums>
  FBN_DEVICE Partial Merge(int part, int64_t channel, bool has_channel, const Partial& own) const {
    if (has_channel && TeamMember() == 0) Send(At(part, channel), own);
    Sums sums;
    const double values_per_unit = t_.planar ? t_.vector : 1;
    const double full_count = t_.chunk * values_per_unit;
    const double last_count = t_.UnitsIn(t_.parts - 1) * values_per_unit;
#pragma unroll 1
    for (int first = 0; first < t_.parts; first += kBatch * kTeam) {
      const auto sender = [&](int i) { return first + i * kTeam + TeamMember(); };
      const auto expects = [&](int i) { return has_channel && sender(i) < t_.parts; };
      Mailbox mail[kBatch];
      bool waiting;
      do {
        FBN_UNROLLED(i, kBatch) mail[i] = expects(i) ? Receive(At(sender(i), channel)) : Mailbox{};
        waiting = false;
        FBN_UNROLLED(i, kBatch) waiting |= mail[i].x == kEmpty || mail[i].y == kEmpty;
      } while (waiting);
      if (first == 0) sums.pivot = __longlong_as_double(__shfl_sync(kAllLanes, mail[0].x, 0, kTeam));
      FBN_UNROLLED(i, kBatch) {
        if (!expects(i)) continue;
        sums.Add({sender(i) == t_.parts - 1 ? last_count : full_count,
                  __longlong_as_double(mail[i].x), __longlong_as_double(mail[i].y)});
      }
    }
    AddAcrossLanes<kTeam>(sums);
    return sums.Finish();
  }

 private:
  using Mailbox = longlong2;  // The bits of a Partial's first and second.
  static constexpr long long kEmpty = -1;
  static constexpr int kBatch = 5;

  FBN_DEVICE Mailbox& At(int part, int64_t channel) const {
    return mailboxes_[part * channels_ + channel];
  }

  static FBN_DEVICE void Send(Mailbox& to, const Partial& partial) {
    const auto bits = [](double value) {
      const long long raw = __double_as_longlong(value);
      return raw == kEmpty ? kEmpty - 1 : raw;  // Another NaN.
    };
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(&to), "l"(bits(partial.first)), "l"(bits(partial.second)) : "memory");
  }

  static FBN_DEVICE Mailbox Receive(const Mailbox& from) {
    Mailbox mail;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(mail.x), "=l"(mail.y) : "l"(&from) : "memory");
    return mail;
  }

  int64_t channels_;
  const Tiling& t_;
  Mailbox* mailboxes_;
};

}  // namespace fbn::cuda
