// Sums a block's items per channel: a stretch of steps in Real, and those sums in float64.
//
// Every thread calls Start with its first item, present or not, then Add with each that is present,
// and Flush whenever due() more steps have passed, and after the last. Finish then gives each
// thread of a channel's team its share of the sums, about one pivot.
#pragma once

#include "cc/cuda/sums/plane_sums.cuh"
#include "cc/cuda/sums/row_sums.cuh"

namespace fbn::cuda {

template <class Tile, bool kBackward, int kThreads>
using BlockSums = std::conditional_t<
    Tile::kLayout == Layout::kRows, RowSums<Tile, kBackward, kThreads>,
    std::conditional_t<Tile::kLayout == Layout::kPlanes, PlaneSums<Tile, kBackward, kThreads>,
                       ShortPlaneSums<Tile, kBackward, kThreads>>>;

}  // namespace fbn::cuda
