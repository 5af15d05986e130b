// A search's loop over candidates is as wide as the instruction set's vectors.
#include "ops/weight/search_cpu.h"

namespace narrows {
namespace {

template <class Search>
void run(const Search& search, int64_t first, int64_t last) {
  const Search local = search;  // Byte stores could alias the shared one.
  for (int64_t index = first; index < last; ++index) local(index);
}

}  // namespace

template <>
void search_groups<cpu::Isa::NARROWS_ISA>(const SearchInt4Group& search, int64_t first, int64_t last) {
  run(search, first, last);
}

template <>
void search_groups<cpu::Isa::NARROWS_ISA>(const QuantizeGroup<CodeType::kInt4>& search, int64_t first, int64_t last) {
  run(search, first, last);
}

template <>
void search_groups<cpu::Isa::NARROWS_ISA>(const QuantizeGroup<CodeType::kMxFp4>& search, int64_t first, int64_t last) {
  run(search, first, last);
}

}  // namespace narrows
