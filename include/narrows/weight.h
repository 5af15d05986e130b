// Quantized weights, repacked for their device. See docs/ops/weights.md.
//
// The functions here are for load time: they allocate, and on a GPU they wait for the stream before they return.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "narrows/context.h"
#include "narrows/scheme.h"
#include "narrows/tensor.h"

namespace narrows {

/// The columns first to last - 1.
struct ColumnRange {
  int64_t first = 0;
  int64_t last = 0;

  friend bool operator==(const ColumnRange&, const ColumnRange&) = default;
};

/// A weight in its public, device-independent form. Expert weights put an axis E in front of every shape.
struct WeightParts {
  Scheme scheme = Scheme::kW8A8Dynamic;
  /// [N, K] int8 or float8_e4m3fn. As int8, INT4 codes are -8 to 7 and E2M1 codes 0 to 15. Both may also come two to a
  /// byte, as uint8 [N, K / 2].
  Tensor values;
  /// [N]; one element for fp8_per_tensor; [ceil(N / 128), ceil(K / 128)] or [N, ceil(K / 128)] for fp8_block. Beside a
  /// group_scale, one element serves all rows.
  Tensor scale;
  /// A float [N, K / g], for a group size g that the scheme allows. fp8_block32 also takes [ceil(N / 32), K / 32].
  std::optional<Tensor> group_scale;
  /// w8a8_static only, one element each. The zero point defaults to 0.
  std::optional<Tensor> input_scale;
  std::optional<Tensor> input_zero_point;
  /// The columns of `values` that make the weight, when the others only pad it out to the edges of its groups or
  /// blocks. A shard that was cut inside a group needs this.
  std::optional<ColumnRange> columns;
  /// w4a16 and w8a16 only: integers in the codes' range and of the shape of group_scale, subtracted from the codes.
  std::optional<Tensor> zero_point = {};
  /// w4a16 and w8a16 only, and not for experts: the group of each column, as int32 or int64 [K]. This is GPTQ's
  /// activation order. A group may have up to 256 columns.
  std::optional<Tensor> group_index = {};
};

/// An immutable weight [N, K], or [E, N, K] for experts. Copies share its memory.
class QuantizedWeight {
 public:
  /// Opaque, and meaningful only to the build of the library that made it: never store it.
  using Descriptor = std::array<int64_t, 16>;

  /// For language bindings, which hold a weight as its storage() and descriptor(). Refuses those of another
  /// kind of device, or of a release that packed differently.
  QuantizedWeight(Tensor storage, const Descriptor& descriptor);

  [[nodiscard]] Scheme scheme() const;
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] Device device() const { return storage_.device; }
  [[nodiscard]] int64_t nbytes() const { return storage_.numel(); }
  [[nodiscard]] const Tensor& storage() const { return storage_; }
  [[nodiscard]] const Descriptor& descriptor() const { return descriptor_; }

 private:
  Tensor storage_;
  Descriptor descriptor_;
};

/// Quantizes a finite float [N, K] or [E, N, K], each expert alone. `group_size` matters to w4a8_dynamic, w4a16 and
/// w8a16, where unset means one scale an output channel. `zero_points` is for the groups of w4a16 and w8a16. The scales
/// of four-bit codes are searched for, with no data.
QuantizedWeight quantize_weight(const Context& context, const Tensor& w, Scheme scheme,
                                std::optional<int64_t> group_size = 128, bool zero_points = false);

/// Repacks finished codes and scales for their device, and changes no value.
QuantizedWeight pack_weight(const Context& context, const WeightParts& parts);

/// The inverse of pack_weight. Scales come back as float32, and zero points and four-bit codes as int8.
WeightParts unpack_weight(const Context& context, const QuantizedWeight& weight);

/// Writes the real values into the contiguous float32 `out`, of the weight's shape.
void dequantize_weight(const Context& context, const QuantizedWeight& weight, const Tensor& out);

/// Joins weights along N without requantizing. Per-tensor scales that differ become per-channel scales.
QuantizedWeight concat_weights(const Context& context, std::span<const QuantizedWeight> parts);

/// Makes one [E, N, K] weight of E matrices that have the same shape, scheme and group size. Among
/// per-channel experts, per-tensor scales become per-channel scales.
QuantizedWeight stack_weights(const Context& context, std::span<const QuantizedWeight> experts);

/// Tensor parallelism: kColumn cuts N, so that outputs are concatenated, and kRow cuts K, so that they are summed.
enum class ShardMode { kColumn, kRow };

struct ShardOptions {
  ShardMode mode = ShardMode::kColumn;
  int64_t rank = 0;
  int64_t world_size = 1;
  /// kColumn only: the row counts of fused parts, each of which is cut alone.
  std::vector<int64_t> splits;
};

/// One rank's slice of a weight. Every element keeps its exact value, wherever the cut falls.
QuantizedWeight shard_weight(const Context& context, const QuantizedWeight& weight, const ShardOptions& options);

}  // namespace narrows
