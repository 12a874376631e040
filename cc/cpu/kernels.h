// The vector loops, one set per instruction set and dtype. They know neither threads nor channels'
// statistics: backend.cc splits the work and merges the results.
#pragma once

#include "cc/core/problem.h"

namespace fbn::cpu {

inline constexpr int64_t kMostLanes = 16;
// Element-wise work comes in blocks of one ReLU mask word.
inline constexpr int64_t kBlock = 64;

// Arrays of Real, each followed by kMostLanes entries that repeat it from the start.
struct Coefficients {
  void* mean;  // The three of Affine.
  void* gain;
  void* bias;
  void* slope;  // The two of Correction.
  void* constant;
  void* input_bias;  // Its values count only where the input is activated.
};

// A piece of a tensor, counted in elements.
struct Matrix {
  // Where a column's sums and coefficients are.
  constexpr int64_t EntryOf(int64_t column) const {
    if (column < wrapped) return column % kMostLanes;
    return wrapped > 0 ? column - wrapped + kMostLanes : column;
  }

  int64_t start;
  int64_t rows;
  int64_t stride;
  int64_t columns;
  int64_t wrapped = 0;  // This many columns, a multiple of kMostLanes, share the first entries.
  int64_t next = 0;     // The start of a like matrix that is read after this one: only a hint.
};

// A Matrix's entries, rounded up to kMostLanes; the extra ones collect garbage.
struct ColumnSums {
  const double* pivot;  // Moments only.
  double* first;
  double* second;
};

// The elements from a multiple of kBlock up to `end`.
struct Span {
  int64_t begin;
  int64_t end;
  bool around_cache;  // How to write.
  bool many_streams;  // As in Target.
};

struct Kernels {
  double (*element)(const void* tensor, int64_t index);
  // Each adds to `sums`, as MomentSums and GradientSums do. `columns` is indexed by entry.
  void (*add_moments)(const Problem& p, const void* x, const Coefficients& columns,
                      const Matrix& matrix, const ColumnSums& sums);
  void (*add_gradient_sums)(const Problem& p, const BackwardArgs& args, const Coefficients& columns,
                            const Matrix& matrix, const ColumnSums& sums);
  void (*normalize)(const Problem& p, const ForwardArgs& args, const Coefficients& channels,
                    const Span& span);
  void (*input_gradient)(const Problem& p, const BackwardArgs& args, const Coefficients& channels,
                         const Span& span);
  // The same two with pooling. Their spans count windows, and cells.
  void (*pool)(const Problem& p, const ForwardArgs& args, const Coefficients& channels,
               const Span& span);
  void (*pooled_input_gradient)(const Problem& p, const BackwardArgs& args,
                                const Coefficients& channels, const Span& span);
  // And with a gate. Their spans count rows, or planes where `inner` is above 1.
  void (*gate)(const Problem& p, const ForwardArgs& args, const Coefficients& channels,
               const Span& span);
  void (*gated_input_gradient)(const Problem& p, const BackwardArgs& args,
                               const Coefficients& channels, const Span& span);
  // Sets SampleSums of this many parts. Its span counts the samples' parts, or planes.
  void (*sum_samples)(const Problem& p, const BackwardArgs& args, const Coefficients& channels,
                      int64_t parts, double* pieces, const Span& span);
};

using KernelsOf = Kernels (*)(fbn_dtype dtype, bool many_streams);

}  // namespace fbn::cpu
