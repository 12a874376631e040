// Walks a tensor as one flat array, whatever its shape, so that every vector is full.
#pragma once

#include "cc/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// Follows the channels of consecutive vectors, where each element has the next channel.
template <class T>
class InterleavedChannels {
 public:
  InterleavedChannels() = default;
  InterleavedChannels(const Problem& p, int64_t begin)
      : channels_(p.channels), step_(kLanes<T> % p.channels), channel_(begin % p.channels) {}

  HWY_INLINE VecOf<T> Get(const void* values) const {
    return Load(static_cast<const RealOf<T>*>(values) + channel_);
  }

  HWY_INLINE void Advance() {
    channel_ += step_;
    if (channel_ >= channels_) channel_ -= channels_;
  }

 private:
  int64_t channels_;
  int64_t step_;
  int64_t channel_;
};

// The same, where `inner` elements in a row share a channel.
template <class T>
class PlanarChannels {
  using Index = hwy::MakeSigned<RealOf<T>>;

 public:
  using LaneTable = Index[kLanes<T> + 1][kLanes<T>];

  // table[n][lane] becomes the lane's channel, counted from a first one that has n elements left.
  static void Fill(const Problem& p, LaneTable& table) {
    for (int64_t n = 1; n <= kLanes<T>; ++n) {
      Index channel = 0;
      for (int64_t lane = 0, next = n; lane < kLanes<T>; ++lane) {
        if (lane == next) ++channel, next += p.inner;
        table[n][lane] = channel;
      }
    }
  }

  PlanarChannels() = default;
  PlanarChannels(const Problem& p, int64_t begin, const LaneTable& table)
      : table_(table),
        channels_(p.channels),
        inner_(p.inner),
        channel_step_(kLanes<T> / p.inner % p.channels),
        element_step_(kLanes<T> % p.inner),
        channel_(begin / p.inner % p.channels),
        left_(p.inner - begin % p.inner) {}

  HWY_INLINE VecOf<T> Get(const void* values) const {
    const auto* first = static_cast<const RealOf<T>*>(values) + channel_;
    if (left_ >= kLanes<T>) return hn::Set(TagOf<T>(), *first);
    return hn::TableLookupLanes(Load(first), hn::SetTableIndices(TagOf<T>(), table_[left_]));
  }

  HWY_INLINE void Advance() {
    channel_ += channel_step_;
    left_ -= element_step_;
    if (left_ <= 0) left_ += inner_, ++channel_;
    if (channel_ >= channels_) channel_ -= channels_;
  }

 private:
  const Index (*table_)[kLanes<T>];
  int64_t channels_;
  int64_t inner_;
  int64_t channel_step_;
  int64_t element_step_;
  int64_t channel_;
  int64_t left_;
};

// Calls function(what makes the problem's kind of channel follower, given a first element).
template <class T, class Function>
HWY_INLINE void WithChannels(const Problem& p, const Function& function) {
  if (p.inner == 1)
    return function([&](int64_t begin) HWY_ATTR { return InterleavedChannels<T>(p, begin); });
  typename PlanarChannels<T>::LaneTable table;
  PlanarChannels<T>::Fill(p, table);
  function([&](int64_t begin) HWY_ATTR { return PlanarChannels<T>(p, begin, table); });
}

// Follows the place in the ReLU mask of consecutive blocks.
class MaskCursor {
 public:
  MaskCursor() = default;
  MaskCursor(const Problem& p, int64_t begin)
      : tiles_(MaskIsTiled(p) ? p.channels / kBlock : 1),
        outer_(p.outer),
        tile_(begin / kBlock % tiles_),
        row_(begin / kBlock / tiles_) {}

  // `size` is the block's; the mask ends on a multiple of 32 bits.
  HWY_INLINE void Write(uint8_t* mask, uint64_t bits, int64_t size) {
    if (HWY_UNLIKELY(size < kBlock)) bits &= (uint64_t{1} << size) - 1;
    Move(Fetched(mask + Next()), &bits, size);
  }

  HWY_INLINE uint64_t Read(const uint8_t* mask, int64_t size) {
    uint64_t bits = 0;
    Move(&bits, Fetched(mask + Next()), size);
    return bits;
  }

 private:
  // The mask's tiles are too many streams for the hardware to follow.
  template <class Byte>
  static HWY_INLINE Byte* Fetched(Byte* word) {
    __builtin_prefetch(word + 64);
    return word;
  }

  static HWY_INLINE void Move(void* to, const void* from, int64_t size) {
    HWY_LIKELY(size > 32) ? std::memcpy(to, from, 8) : std::memcpy(to, from, 4);
  }

  HWY_INLINE int64_t Next() {
    const int64_t byte = (tile_ * outer_ + row_) * 8;
    if (++tile_ == tiles_) tile_ = 0, ++row_;
    return byte;
  }

  int64_t tiles_;
  int64_t outer_;
  int64_t tile_;
  int64_t row_;
};

// Calls function(start, size, channels, cursor) for each block of the span; it advances the last
// two. For many streams, several parts of the span take turns.
template <class MakeChannels, class Function>
HWY_INLINE void ForEachBlock(const Problem& p, const Span& span, const MakeChannels& make_channels,
                             const Function& function) {
  constexpr int64_t kMostStreams = 8;
  const int64_t count = span.many_streams ? kMostStreams : 1;
  struct Stream {
    decltype(make_channels(0)) channels;
    MaskCursor cursor;
  };
  // An odd number of blocks, so that the streams do not reach the ends of pages together.
  const int64_t length = (CeilDiv(span.end - span.begin, count * kBlock) | 1) * kBlock;
  Stream streams[kMostStreams] = {};
  for (int64_t i = 0, start = span.begin; start < span.end; ++i, start += length) {
    streams[i] = Stream{make_channels(start), MaskCursor(p, start)};
  }
  for (int64_t turn = span.begin; turn < span.begin + length; turn += kBlock) {
    for (int64_t i = 0, start = turn; start < span.end; ++i, start += length) {
      Stream stream = streams[i];  // A copy stays in registers.
      function(start, std::min(kBlock, span.end - start), stream.channels, stream.cursor);
      streams[i] = stream;
    }
  }
}

// A whole block to read, padded with zeros at the tensor's end. Null for a null tensor. It fetches
// the block that is `ahead` bytes on.
template <class T>
HWY_INLINE const T* InputBlock(const void* tensor, int64_t start, int64_t size, size_t ahead,
                               T* padded) {
  if (!tensor) return nullptr;
  const T* block = static_cast<const T*>(tensor) + start;
  if (HWY_LIKELY(size == kBlock)) {
#pragma GCC unroll 8
    for (size_t line = 0; line < kBlock * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(block) + ahead + line);
    }
    return block;
  }
  std::fill(std::copy_n(block, size, padded), padded + kBlock, T{});
  return padded;
}

// Writes whole blocks to a tensor: directly, or through `staging` to blend, stream or cut short.
template <class T, bool kMayBlend = true>
class OutputBlocks {
 public:
  OutputBlocks(void* tensor, const fbn_blend& blend, bool streams, T* staging)
      : tensor_(static_cast<T*>(tensor)),
        staging_(staging),
        alpha_(static_cast<RealOf<T>>(blend.alpha)),
        beta_(static_cast<RealOf<T>>(blend.beta)),
        blends_(Blends(blend)),
        streams_(streams && !blends_ && IsAligned(tensor, 64)) {}

  HWY_INLINE void Open(int64_t start, int64_t size) {
    block_ = streams_ || size < kBlock ? staging_ : tensor_ + start;
    if (HWY_UNLIKELY(size < kBlock && beta_ != 0)) InputBlock(tensor_, start, size, 0, staging_);
  }

  HWY_INLINE void Put(int64_t i, VecOf<T> value) const {
    if (kMayBlend && HWY_UNLIKELY(blends_)) {
      const TagOf<T> d;
      value = hn::Mul(value, hn::Set(d, alpha_));
      if (beta_ != 0) value = hn::MulAdd(Load(block_ + i), hn::Set(d, beta_), value);
    }
    Store(value, block_ + i);
  }

  HWY_INLINE void Close(int64_t start, int64_t size) const {
    if (HWY_UNLIKELY(size < kBlock)) {
      std::copy_n(staging_, size, tensor_ + start);
    } else if (streams_) {
      // Loads as wide as Put's stores are forwarded from them; wider ones would stall.
      const hn::CappedTag<uint8_t, std::max<size_t>(kLanes<T> * sizeof(T), 16)> bytes;
#pragma GCC unroll 8
      for (size_t i = 0; i < kBlock * sizeof(T); i += hn::Lanes(bytes)) {
        hn::Stream(hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(staging_) + i), bytes,
                   reinterpret_cast<uint8_t*>(tensor_ + start) + i);
      }
    }
  }

 private:
  T* tensor_;
  T* staging_;
  T* block_ = nullptr;
  RealOf<T> alpha_;
  RealOf<T> beta_;
  bool blends_;
  bool streams_;
};

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
