// Splitting a step's examples over ranks and micro-batches.
#pragma once

#include "tree.h"

namespace frictive {

// Example e is sequences groups[e] up to groups[e + 1], and is never split.
//
// Returns the examples of each micro-batch, costliest first, in a number that `ranks` divides. A micro-batch
// costs its tree's nodes if `shared`, else its padded size. None costs more than `budget` unless it is a single
// example, and none is empty unless every other one is a single example.
std::vector<Indices> pack(const Sequences& sequences, const Indices& groups, int64_t ranks, int64_t budget,
                          bool shared);

}  // namespace frictive
