#include "packing.h"

#include <algorithm>

namespace frictive {
namespace {

struct Example {
  int64_t index, first;  // `first` is its earliest sequence in lexicographic order
  int64_t sequences, longest;
  int64_t nodes, overlap;  // its own tree's size, and the prefix it shares with the example before it
};

struct MicroBatch {
  Indices examples;
  int64_t nodes = 0, sequences = 0, longest = 0;

  int64_t cost(bool shared) const { return shared ? nodes : sequences * longest; }

  int64_t cost_with(const Example& next, bool shared) const {
    return shared ? nodes + next.nodes - next.overlap : (sequences + next.sequences) * std::max(longest, next.longest);
  }

  void add(const Example& next) {
    nodes += next.nodes - (examples.empty() ? 0 : next.overlap);
    sequences += next.sequences;
    longest = std::max(longest, next.longest);
    examples.push_back(next.index);
  }
};

// Examples in an order in which neighbours are cheap to batch together: by content on the tree, by length when padded.
std::vector<Example> sorted_examples(const Sequences& sequences, const Indices& groups, bool shared) {
  std::vector<Example> examples;
  for (int64_t e = 0; e + 1 < static_cast<int64_t>(groups.size()); ++e) {
    const int64_t first = groups[e], last = groups[e + 1];
    Example example{e, sequences.sorted(first, last)[0], last - first, 0, tree_size(sequences, first, last), 0};
    for (int64_t s = first; s < last; ++s) example.longest = std::max(example.longest, sequences.length(s));
    examples.push_back(example);
  }
  std::stable_sort(examples.begin(), examples.end(), [&](const Example& a, const Example& b) {
    return shared ? sequences.before(a.first, b.first) : a.longest < b.longest;
  });
  for (size_t i = 1; i < examples.size(); ++i) {
    const int64_t before = examples[i - 1].index;
    for (int64_t s = groups[before]; s < groups[before + 1]; ++s)
      examples[i].overlap = std::max(examples[i].overlap, sequences.common_prefix(s, examples[i].first));
  }
  return examples;
}

// Fills micro-batches up to `limit`, closing them early where that is the only way to make `wanted` of them.
std::vector<MicroBatch> cut(const std::vector<Example>& examples, int64_t limit, size_t wanted, bool shared) {
  std::vector<MicroBatch> batches;
  for (size_t i = 0; i < examples.size(); ++i) {
    const bool scarce = batches.size() + examples.size() - i <= wanted;
    if (batches.empty() || scarce || batches.back().cost_with(examples[i], shared) > limit) batches.emplace_back();
    batches.back().add(examples[i]);
  }
  return batches;
}

}  // namespace

std::vector<Indices> pack(const Sequences& sequences, const Indices& groups, int64_t ranks, int64_t budget,
                          bool shared) {
  const auto examples = sorted_examples(sequences, groups, shared);
  const size_t count = (cut(examples, budget, 0, shared).size() + ranks - 1) / ranks * ranks;

  // The lowest limit that needs no more micro-batches than the budget does is the most even split.
  int64_t low = 0, high = budget;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (cut(examples, middle, 0, shared).size() <= count) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  auto batches = cut(examples, high, count, shared);

  // Neighbours in the result run at the same time on different ranks, so they should cost about the same.
  std::stable_sort(batches.begin(), batches.end(),
                   [=](const MicroBatch& a, const MicroBatch& b) { return a.cost(shared) > b.cost(shared); });
  std::vector<Indices> result(count);
  for (size_t i = 0; i < batches.size(); ++i) result[i] = std::move(batches[i].examples);
  return result;
}

}  // namespace frictive
