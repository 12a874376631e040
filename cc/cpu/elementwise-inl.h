// The second pass of forward and of backward.
#pragma once

#include "cc/cpu/activation-inl.h"
#include "cc/cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fbn::cpu::HWY_NAMESPACE {

// Arguments come by value, or every vector store would make the compiler load them again.
template <class T, Loop kLoop, class MakeChannels>
void NormalizeSpan(const Problem& p, const ForwardArgs args, const Coefficients k, const Span span,
                   const MakeChannels& make_channels) {
  const TagOf<T> d;
  const Activation<T> activation(ActivationOf(p));
  const InputStep<T> input(p);
  const size_t ahead = PrefetchBytes(span.many_streams);
  const void* const side_input = MayHaveSideInput(kLoop) ? args.side_input : nullptr;
  const bool adds_after = kLoop == Loop::kAny && AddsAfter(p);
  uint8_t* const mask = MaskIn(p, args.reserve);
  alignas(64) T scratch[3][kBlock];
  OutputBlocks<T> y(args.y, args.blend, span.around_cache, scratch[2]);
  ForEachBlock(p, span, make_channels,
               [&](int64_t start, int64_t size, auto& channels, MaskCursor& cursor) FBN_LOOP_BODY {
                 const T* x = InputBlock(args.x, start, size, ahead, scratch[0]);
                 const T* side = InputBlock(side_input, start, size, ahead, scratch[1]);
                 y.Open(start, size);
                 uint64_t positive = 0;
                 for (int64_t i = 0; i < kBlock; i += kLanes<T>, channels.Advance()) {
                   auto v = input.Value(kLoop, Load(x + i), channels.Get(k.input_bias));
                   v = hn::MulAdd(hn::Sub(v, channels.Get(k.mean)), channels.Get(k.gain),
                                  channels.Get(k.bias));
                   if (kLoop == Loop::kMask || (side && !adds_after))
                     v = hn::Add(v, Load(side + i));
                   if (kLoop == Loop::kMask)
                     positive |= hn::BitsFromMask(d, hn::Gt(v, hn::Zero(d))) << i;
                   v = activation.Value(kLoop, v);
                   y.Put(i, adds_after ? hn::Add(v, Load(side + i)) : v);
                 }
                 y.Close(start, size);
                 if (kLoop == Loop::kMask && mask) cursor.Write(mask, positive, size);
               });
  if (span.around_cache) hwy::FlushStream();
}

// A batch norm in training, as nearly every caller has it.
constexpr bool IsUsual(const Problem& p, const BackwardArgs& args) {
  return p.training && !IsGrouped(p) && !Blends(args.data_blend) && KeepsMask(p) == !!args.dz;
}

// With a cheap activation, the branches for other calls are a quarter of this loop's work.
template <class T, Loop kLoop>
inline constexpr bool kHasUsualLoop =
    kOwnLoop<T, kLoop> == kLoop &&
    (kLoop == Loop::kNone || kLoop == Loop::kRelu || kLoop == Loop::kRelu6 || kLoop == Loop::kMask);

template <class T, Loop kLoop, bool kIsUsual, class MakeChannels>
void InputGradientSpan(const Problem& p, const BackwardArgs args, const Coefficients k,
                       const Span span, const MakeChannels& make_channels) {
  const TagOf<T> d;
  const Activation<T> activation(ActivationOf(p));
  const InputStep<T> input(p);
  const size_t ahead = PrefetchBytes(span.many_streams);
  const bool training = kIsUsual || p.training, is_grouped = !kIsUsual && IsGrouped(p);
  const bool has_dz = kIsUsual ? kLoop == Loop::kMask : args.dz != nullptr;
  const bool by_result = !kIsUsual && GatesByResult(p, args);
  const bool adds_after = kLoop == Loop::kAny && AddsAfter(p);
  const void* const side_input =
      kLoop == Loop::kAny && RereadsSideInput(p) ? args.side_input : nullptr;
  const uint8_t* const mask = MaskIn(p, args.reserve);
  alignas(64) T scratch[5][kBlock];
  OutputBlocks<T, !kIsUsual> dx(args.dx, args.data_blend, span.around_cache, scratch[3]);
  OutputBlocks<T, !kIsUsual> dz(args.dz, args.data_blend, span.around_cache, scratch[4]);
  ForEachBlock(
      p, span, make_channels,
      [&](int64_t start, int64_t size, auto& channels, MaskCursor& cursor) FBN_LOOP_BODY {
        const T* x = InputBlock(args.x, start, size, ahead, scratch[0]);
        const T* dy = InputBlock(args.dy, start, size, ahead, scratch[1]);
        const T* side = InputBlock(side_input, start, size, ahead, scratch[2]);
        const uint64_t positive = kLoop == Loop::kMask ? cursor.Read(mask, size) : 0;
        dx.Open(start, size);
        if (has_dz) dz.Open(start, size);
        for (int64_t i = 0; i < kBlock; i += kLanes<T>, channels.Advance()) {
          const auto raw = Load(x + i), input_bias = channels.Get(k.input_bias);
          const auto centered = hn::Sub(input.Value(kLoop, raw, input_bias), channels.Get(k.mean));
          const auto gain = channels.Get(k.gain);
          auto g = Load(dy + i);
          if (kLoop == Loop::kMask) {
            g = KeptAt(d, positive >> i, g);
          } else if (kLoop != Loop::kNone) {
            const auto normalized =
                by_result ? raw : hn::MulAdd(centered, gain, channels.Get(k.bias));
            g = activation.Gradient(kLoop, side ? hn::Add(normalized, Load(side + i)) : normalized,
                                    g);
          }
          const auto side_gradient = adds_after ? Load(dy + i) : g;  // Before dx overwrites it.
          if (training) {
            const auto slope = channels.Get(k.slope), constant = channels.Get(k.constant);
            g = is_grouped ? hn::MulAdd(g, gain, hn::MulAdd(centered, slope, constant))
                           : hn::MulAdd(hn::MulAdd(centered, slope, g), gain, constant);
          } else {
            g = hn::Mul(g, gain);
          }
          dx.Put(i, input.Gradient(kLoop, raw, input_bias, g));
          if (has_dz) dz.Put(i, side_gradient);
        }
        dx.Close(start, size);
        if (has_dz) dz.Close(start, size);
      });
  if (span.around_cache) hwy::FlushStream();
}

template <class T>
void Normalize(const Problem& p, const ForwardArgs& args, const Coefficients& k, const Span& span) {
  // Inference keeps no mask, but that loop serves it too.
  const bool is_relu_of_sum = AddsBefore(p) && p.activation == FBN_ACTIVATION_RELU;
  WithChannels<T>(p, [&](const auto& make_channels) HWY_ATTR {
    WithLoop<T>(is_relu_of_sum ? Loop::kMask : LoopOf(p), [&](auto loop) HWY_ATTR {
      NormalizeSpan<T, loop>(p, args, k, span, make_channels);
    });
  });
}

template <class T>
void InputGradient(const Problem& p, const BackwardArgs& args, const Coefficients& k,
                   const Span& span) {
  WithChannels<T>(p, [&](const auto& make_channels) HWY_ATTR {
    WithLoop<T>(LoopOf(p), [&](auto loop) HWY_ATTR {
      if constexpr (kHasUsualLoop<T, loop>) {
        if (IsUsual(p, args))
          return InputGradientSpan<T, loop, true>(p, args, k, span, make_channels);
      }
      InputGradientSpan<T, loop, false>(p, args, k, span, make_channels);
    });
  });
}

}  // namespace fbn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
