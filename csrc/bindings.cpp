// NumPy arrays in and out. Nothing here links against torch, so one build serves every version of it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <functional>

#include "attention.h"
#include "packing.h"
#include "tree.h"

namespace py = pybind11;
using namespace frictive;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

Sequences view(const Array<int32_t>& tokens, const Array<int64_t>& offsets) {
  const int64_t *first = offsets.data(), *last = first + offsets.size();
  if (first == last || *first != 0 || last[-1] != tokens.size() || !std::is_sorted(first, last))
    throw py::value_error("offsets must rise from 0 to the number of tokens");
  return {tokens.data(), first, offsets.size() - 1};
}

template <Indices Tree::*field>
Array<int64_t> array_of(const Tree& tree) {
  return Array<int64_t>((tree.*field).size(), (tree.*field).data());
}

Heads heads_of(const py::array_t<float, 0>& array) {
  return {const_cast<float*>(array.data()), array.strides(0) / array.itemsize(), array.strides(1) / array.itemsize()};
}

// `heads` lists the fields of `Attention`, then for the backward pass those of `Gradients`. They are trusted.
void forward_or_backward(const std::vector<py::array_t<float, 0>>& heads, const std::vector<Array<int64_t>>& tree,
                         int64_t window, float scale, int threads) {
  std::vector<Heads> h(heads.size());
  std::transform(heads.begin(), heads.end(), h.begin(), heads_of);
  const Attention attention{h[0], h[1], h[2], h[3], h[4], heads[0].shape(1), heads[1].shape(1), heads[0].shape(2),
                            tree[0].data(), tree[1].data(), tree[2].data(), tree[2].size() - 1, window, scale, threads};
  const int64_t copies = heads.back().shape(1) / attention.kv_heads;
  py::gil_scoped_release unlocked;
  if (h.size() == 5) {
    attention_forward(attention);
  } else {
    attention_backward(attention, {h[5], h[6], h[7], h[8], copies});
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Tree>(module, "Tree")
      .def_property_readonly("tokens", array_of<&Tree::tokens>)
      .def_property_readonly("depths", array_of<&Tree::depths>)
      .def_property_readonly("nodes", array_of<&Tree::nodes>)
      .def_property_readonly("cu_seqlens_q", array_of<&Tree::cu_seqlens_q>)
      .def_property_readonly("paths", array_of<&Tree::paths>)
      .def_property_readonly("cu_seqlens_k", array_of<&Tree::cu_seqlens_k>);

  module.def("build_tree", [](const Array<int32_t>& tokens, const Array<int64_t>& offsets) {
    const Sequences sequences = view(tokens, offsets);
    py::gil_scoped_release unlocked;
    return build_tree(sequences);
  });

  module.attr("BUILT_FOR_AVX512") = BUILT_FOR_AVX512;
  module.def("attend", forward_or_backward);

  module.def("pack", [](const Array<int32_t>& tokens, const Array<int64_t>& offsets, const Indices& groups,
                        int64_t ranks, int64_t budget, bool shared) {
    const Sequences sequences = view(tokens, offsets);
    if (groups.empty() || groups.front() != 0 || groups.back() != sequences.count ||
        std::adjacent_find(groups.begin(), groups.end(), std::greater_equal<>()) != groups.end())
      throw py::value_error("groups must rise strictly from 0 to the number of sequences");
    if (ranks < 1) throw py::value_error("there must be at least one rank");
    py::gil_scoped_release unlocked;
    return pack(sequences, groups, ranks, budget, shared);
  });
}
