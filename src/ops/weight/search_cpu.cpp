// A search's loop over candidates is as wide as the instruction set's vectors.
#include "ops/weight/search_cpu.h"

namespace narrows {

template <cpu::Isa kIsa, class Search>
void search_groups(const Search& search, int64_t first, int64_t last) {
  const Search local = search;  // Byte stores could alias the shared one.
  for (int64_t index = first; index < last; ++index) local(index);
}

template void search_groups<cpu::Isa::NARROWS_ISA>(const SearchInt4Group&, int64_t, int64_t);
template void search_groups<cpu::Isa::NARROWS_ISA>(const QuantizeGroup<CodeType::kInt4>&, int64_t, int64_t);
template void search_groups<cpu::Isa::NARROWS_ISA>(const QuantizeGroup<CodeType::kMxFp4>&, int64_t, int64_t);

}  // namespace narrows
