// The search's loop over candidates is as wide as the instruction set's vectors.
#include "ops/weight/int4_search_cpu.h"

namespace narrows {

template <>
void search_int4_groups<cpu::Isa::NARROWS_ISA>(const SearchInt4Group& search, int64_t first, int64_t last) {
  const SearchInt4Group local = search;  // Byte stores could alias the shared one.
  for (int64_t index = first; index < last; ++index) local(index);
}

}  // namespace narrows
