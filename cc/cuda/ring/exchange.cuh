// Adds one slice's sums among the blocks that share it, with no barrier: a mailbox starts as a NaN
// that no message has, and its readers wait for it to change. Only a cooperative launch, whose
// blocks all run at once, may use this.
//
// With few parts, every block adds up every channel. With many, that floods L2 with reads of the
// same lines, so one warp of one block adds up each channel and posts its coefficients.
#pragma once

#include "cc/cuda/common/grid_barrier.cuh"
#include "cc/cuda/ring/plan.h"
#include "cc/cuda/sums/sums.cuh"

namespace fbn::cuda {

// Every block's moments have the same pivot, so messages simply add.
struct Message {
  double first;
  double second;
};

class Exchange {
 public:
  // `workspace` becomes [channels, parts + 1] mailboxes.
  FBN_DEVICE Exchange(const RingPlan& plan, int part, double* workspace)
      : plan_(plan),
        parts_(plan.tiling.parts),
        part_(part),
        mailboxes_(reinterpret_cast<Mailbox*>(workspace)) {}

  // The channel, within the slice, that this thread helps to add up. May be past the last.
  FBN_DEVICE int MergedChannel() const {
    const int group = threadIdx.x >> plan_.log_mergers;
    return plan_.delegates ? part_ + group * parts_ : group;
  }
  FBN_DEVICE int Merger() const { return threadIdx.x & (Mergers() - 1); }

  // For all of the block's slices. A block barrier must lie between this and Send, and a grid
  // barrier before any other use.
  FBN_DEVICE void Clear(int channels) const {
    const int width = plan_.tiling.width;
    if (threadIdx.x >= width) return;
#pragma unroll 1
    for (int channel = blockIdx.x * width + threadIdx.x; channel < channels;
         channel += plan_.groups * width) {
      *At(channel, part_) = {kEmpty, kEmpty, kEmpty, kEmpty};
      if (part_ == 0) *At(channel, parts_) = {kEmpty, kEmpty, kEmpty, kEmpty};
    }
  }

  FBN_DEVICE void Send(int channel, const Message& message) const {
    Write(At(channel, part_), message);
  }

  // Whole warps call it, each thread with its MergedChannel, if that exists.
  FBN_DEVICE Message Merge(int channel, bool exists) const {
    const Mailbox* from = At(channel, Merger());
    Mailbox mail[kMostMessagesPerMerger] = {};
    const int senders = exists ? parts_ - Merger() : 0;
    bool waiting;
    do {
      waiting = false;
      FBN_UNROLLED(i, kMostMessagesPerMerger) {
        if (i * Mergers() < senders) mail[i] = Read(from + i * Mergers());
      }
      FBN_UNROLLED(i, kMostMessagesPerMerger) waiting |= IsEmpty(mail[i]);
    } while (waiting);
    Message total = Open<Message>(mail[0]);
#pragma unroll
    for (int i = 1; i < kMostMessagesPerMerger; ++i) {
      total.first += Open<Message>(mail[i]).first;
      total.second += Open<Message>(mail[i]).second;
    }
    AddAcrossLanes(Mergers(), total.first, total.second);
    return total;
  }

  template <class Coefficients>
  FBN_DEVICE void Post(int channel, const Coefficients& coefficients) const {
    Write(At(channel, parts_), coefficients);
  }

  template <class Coefficients>
  FBN_DEVICE Coefficients Collect(int channel) const {
    Mailbox mail;
    do {
      mail = Read(At(channel, parts_));
    } while (IsEmpty(mail));
    return Open<Coefficients>(mail);
  }

 private:
  using Mailbox = uint4;
  static constexpr unsigned kEmpty = ~0U;

  FBN_DEVICE int Mergers() const { return 1 << plan_.log_mergers; }

  FBN_DEVICE Mailbox* At(int channel, int part) const {
    return mailboxes_ + (int64_t{channel} * (parts_ + 1) + part);
  }

  // Each half arrives whole, and its upper word tells.
  static FBN_DEVICE bool IsEmpty(const Mailbox& mail) {
    return mail.y == kEmpty || mail.w == kEmpty;
  }

  template <class Content>
  static FBN_DEVICE Content Open(const Mailbox& mail) {
    Content content;
    memcpy(&content, &mail, sizeof(content));
    return content;
  }

  template <class Content>
  static FBN_DEVICE void Write(Mailbox* to, const Content& content) {
    Mailbox mail{};
    memcpy(&mail, &content, sizeof(content));
    // Still NaN, as a double or as a float.
    mail.y = min(mail.y, kEmpty - 1);
    mail.w = min(mail.w, kEmpty - 1);
    const auto halves = Open<ulonglong2>(mail);
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(halves.x),
                 "l"(halves.y)
                 : "memory");
  }

  static FBN_DEVICE Mailbox Read(const Mailbox* from) {
    ulonglong2 halves;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(halves.x), "=l"(halves.y)
                 : "l"(from)
                 : "memory");
    Mailbox mail;
    memcpy(&mail, &halves, sizeof(mail));
    return mail;
  }

  const RingPlan& plan_;
  int parts_;
  int part_;
  Mailbox* mailboxes_;
};

}  // namespace fbn::cuda
