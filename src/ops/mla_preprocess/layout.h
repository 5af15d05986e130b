// The sizes in the descriptor of MlaWeights, and the offsets of the sections in its storage.
#pragma once

#include <array>
#include <cstdint>

#include "narrows/mla_preprocess.h"

namespace narrows {

struct MlaLayout {
  /// In storage order. The sections before kKeys hold float32. A section that the layer lacks is empty.
  enum Section {
    kOnes,  // R / 2 of each: the identity RoPE tables. The ones also serve as the scales of an unquantized projection.
    kZeros,
    kCacheScale,  // Followed by a zero point of 0.
    kQueryScales,
    kQueryNorm,
    kQueryNormBias,
    kLatentNorm,
    kDownBias,
    kUpBias,
    kKeys,  // W_UK, the key rows of kv_up. It and the unquantized projections are packed for GemmF16Params.
    kDown,
    kUp,
    kEnd
  };

  int64_t hidden = 0;      // D
  int64_t query_rank = 0;  // Q
  int64_t latent = 0;      // L
  int64_t rotary = 0;      // R
  int64_t heads = 0;       // H
  int64_t nope = 0;        // P
  DType dtype = DType::kBFloat16;
  float eps = 0;
  bool interleaved = true;
  /// Bit s is set if section s is there.
  uint32_t sections = 0;
  /// Where each section starts, in bytes: a multiple of 256. `arrange` derives them from the rest.
  std::array<int64_t, kEnd + 1> offsets{};

  static MlaLayout of(const MlaWeights::Packed& packed);
  void describe(MlaWeights::Packed& packed) const;

  [[nodiscard]] int64_t down_rows() const { return query_rank + latent + rotary; }
  [[nodiscard]] int64_t up_rows() const { return heads * (nope + rotary); }

  [[nodiscard]] bool has(Section section) const { return (sections >> section & 1U) != 0; }
  [[nodiscard]] int64_t elements(Section section) const;
  void arrange();

  /// Null if the section is not there.
  template <class Element = float>
  [[nodiscard]] Element* find(const Tensor& storage, Section section) const {
    return has(section) ? reinterpret_cast<Element*>(static_cast<char*>(storage.data) + offsets.at(section)) : nullptr;
  }
};

}  // namespace narrows
