#include "ops/mla_preprocess/layout.h"

#include "formats/floats.h"

namespace narrows {

MlaLayout MlaLayout::of(const MlaWeights::Packed& packed) {
  const auto& words = packed.descriptor;
  MlaLayout layout{.hidden = words[0],
                   .query_rank = words[1],
                   .latent = words[2],
                   .rotary = words[3],
                   .heads = words[4],
                   .nope = words[5],
                   .dtype = static_cast<DType>(words[6]),
                   .eps = bits_float(static_cast<uint32_t>(words[7])),
                   .interleaved = words[8] != 0,
                   .sections = static_cast<uint32_t>(words[9])};
  layout.arrange();
  return layout;
}

void MlaLayout::describe(MlaWeights::Packed& packed) const {
  packed.descriptor = {hidden,          query_rank,          latent,  rotary, heads, nope, static_cast<int64_t>(dtype),
                       float_bits(eps), interleaved ? 1 : 0, sections};
}

int64_t MlaLayout::elements(Section section) const {
  const std::array<int64_t, kEnd> counts = {rotary / 2,
                                            rotary / 2,
                                            2,
                                            heads,
                                            query_rank,
                                            query_rank,
                                            latent,
                                            down_rows(),
                                            up_rows(),
                                            heads * nope * latent,
                                            down_rows() * hidden,
                                            up_rows() * query_rank};
  return has(section) ? counts.at(section) : 0;
}

void MlaLayout::arrange() {
  constexpr int64_t kAlignment = 256;
  for (int section = 0; section < kEnd; ++section) {
    const int64_t bytes = elements(static_cast<Section>(section)) * size_of(section < kKeys ? DType::kFloat32 : dtype);
    offsets.at(section + 1) = offsets.at(section) + round_up(bytes, kAlignment);
  }
}

}  // namespace narrows
