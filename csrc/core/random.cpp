// Random numbers whose streams are stored formats: they depend on no library and must not change.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <numeric>

namespace py = pybind11;

namespace ddpsync {
namespace {

// Entry `index` of the SplitMix64 stream that starts at `seed`.
uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Fisher and Yates's shuffle of 0..count-1, inside out.
template <class Index>
void fill_permutation(Index* values, uint64_t count, uint64_t seed) {
  constexpr uint64_t kAhead = 32;  // the swaps miss the cache, but are known in advance
  const auto partner = [seed](uint64_t i) {
    return static_cast<uint64_t>(__uint128_t{random_bits(seed, i)} * (i + 1) >> 64);
  };
  for (uint64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(values + partner(i + kAhead), /*write=*/1);
    values[i] = static_cast<Index>(i);
    std::swap(values[i], values[partner(i)]);
  }
}

void permute(const py::buffer& out, uint64_t seed) {
  const py::buffer_info array = out.request(/*writable=*/true);
  if (array.ndim != 1 || array.strides[0] != array.itemsize ||
      (array.itemsize != 4 && array.itemsize != 8)) {
    throw py::type_error("expected a contiguous int32 or int64 vector");
  }
  const py::gil_scoped_release unlocked;
  if (array.itemsize == 4)
    return fill_permutation(static_cast<int32_t*>(array.ptr), array.size, seed);
  fill_permutation(static_cast<int64_t*>(array.ptr), array.size, seed);
}

}  // namespace

void bind_random(py::module_& module) {
  using namespace py::literals;
  module.def("random_bits", &random_bits, "seed"_a, "index"_a);
  module.def("fill_permutation", &permute, "out"_a, "seed"_a);
}

}  // namespace ddpsync
