#include "packing.h"

#include <algorithm>
#include <functional>
#include <queue>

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

// The longest prefix of `next` that an example which sorts before it has too.
int64_t overlap(const Sequences& sequences, const Indices& groups, int64_t before, const Example& next) {
  int64_t longest = 0;
  for (int64_t s = groups[before]; s < groups[before + 1]; ++s)
    longest = std::max(longest, sequences.common_prefix(s, next.first));
  return longest;
}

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
  for (size_t i = 1; i < examples.size(); ++i)
    examples[i].overlap = overlap(sequences, groups, examples[i - 1].index, examples[i]);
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

// Consecutive examples that share too much to be parted.
struct Cluster {
  size_t begin, end;
  int64_t nodes;  // besides the prefix that every example has
};

// An example joins the one before it if they share over a quarter of its nodes.
std::vector<Cluster> clusters_of(const std::vector<Example>& examples) {
  int64_t common = examples.back().overlap;
  for (size_t i = 1; i < examples.size(); ++i) common = std::min(common, examples[i].overlap);
  std::vector<Cluster> clusters;
  for (size_t i = 0; i < examples.size(); ++i) {
    const Example& example = examples[i];
    if (i == 0 || 4 * (example.overlap - common) <= example.nodes - common) {
      clusters.push_back({i, i + 1, example.nodes - common});
    } else {
      clusters.back().end = i + 1;
      clusters.back().nodes += example.nodes - example.overlap;
    }
  }
  return clusters;
}

// Gives each cluster, largest first, to the micro-batch with the fewest nodes so far.
std::vector<MicroBatch> deal(const Sequences& sequences, const Indices& groups, const std::vector<Example>& examples,
                             size_t count) {
  auto clusters = clusters_of(examples);
  std::stable_sort(clusters.begin(), clusters.end(),
                   [](const Cluster& a, const Cluster& b) { return a.nodes > b.nodes; });
  using Load = std::pair<int64_t, size_t>;  // a micro-batch's nodes, and its index
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (size_t b = 0; b < count; ++b) loads.push({0, b});
  std::vector<size_t> batch_of(examples.size());
  for (const Cluster& cluster : clusters) {
    const auto [nodes, b] = loads.top();
    loads.pop();
    loads.push({nodes + cluster.nodes, b});
    std::fill(batch_of.begin() + cluster.begin, batch_of.begin() + cluster.end, b);
  }
  std::vector<MicroBatch> batches(count);
  for (size_t i = 0; i < examples.size(); ++i) {
    MicroBatch& batch = batches[batch_of[i]];
    Example next = examples[i];
    if (!batch.examples.empty()) next.overlap = overlap(sequences, groups, batch.examples.back(), next);
    batch.add(next);
  }
  return batches;
}

// Neighbours in the result run at the same time on different ranks, so they should cost about the same.
std::vector<MicroBatch> costliest_first(std::vector<MicroBatch> batches, bool shared) {
  std::stable_sort(batches.begin(), batches.end(),
                   [=](const MicroBatch& a, const MicroBatch& b) { return a.cost(shared) > b.cost(shared); });
  return batches;
}

// The nodes that a step waits for: in each round, those of the busiest rank.
int64_t critical_path(const std::vector<MicroBatch>& batches, int64_t ranks) {
  int64_t nodes = 0;
  for (size_t i = 0; i < batches.size(); i += ranks) nodes += batches[i].nodes;
  return nodes;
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
  auto batches = costliest_first(cut(examples, high, count, shared), shared);

  // Cuts keep all the sharing, but with few examples in a micro-batch they are uneven, and the ranks wait.
  if (shared && ranks > 1 && examples.size() > count) {
    auto dealt = costliest_first(deal(sequences, groups, examples, count), shared);
    const bool is_valid = std::all_of(dealt.begin(), dealt.end(), [=](const MicroBatch& batch) {
      return !batch.examples.empty() && (batch.examples.size() == 1 || batch.nodes <= budget);
    });
    if (is_valid && critical_path(dealt, ranks) < critical_path(batches, ranks)) batches = std::move(dealt);
  }
  std::vector<Indices> result(count);
  for (size_t i = 0; i < batches.size(); ++i) result[i] = std::move(batches[i].examples);
  return result;
}

}  // namespace frictive
