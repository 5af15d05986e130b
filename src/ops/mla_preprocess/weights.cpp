// The constructors of MlaWeights.
#include <cfloat>
#include <vector>

#include "core/sequence_check.h"
#include "core/views.h"
#include "formats/weight_layout.h"
#include "ops/mla_preprocess/gemm_f16.h"
#include "ops/mla_preprocess/layout.h"

namespace narrows {
namespace {

using Section = MlaLayout::Section;

/// Keeps a GEMM operand's row, in bytes, within TMA's 32-bit coordinates.
constexpr int64_t kMaxSize = int64_t{1} << 29;

struct NamedVector {
  std::string_view name;
  std::optional<Tensor> tensor;
  Section section;
};

std::array<NamedVector, 7> vectors_of(const MlaWeightParts& parts) {
  return {{{"q_norm", parts.q_norm, MlaLayout::kQueryNorm},
           {"kv_norm", parts.kv_norm, MlaLayout::kLatentNorm},
           {"q_norm_bias", parts.q_norm_bias, MlaLayout::kQueryNormBias},
           {"qkv_down_bias", parts.qkv_down_bias, MlaLayout::kDownBias},
           {"q_up_bias", parts.q_up_bias, MlaLayout::kUpBias},
           {"kv_cache_scale", parts.kv_cache_scale, MlaLayout::kCacheScale},
           {"q_scale", parts.q_scale, MlaLayout::kQueryScales}}};
}

class PartsCheck : public SequenceCheck {
 public:
  explicit PartsCheck(const MlaWeightParts& parts) : SequenceCheck("MlaWeights", parts.kv_up.device), parts_(parts) {}

  [[nodiscard]] MlaLayout layout() const {
    dtype("kv_up", parts_.kv_up, {DType::kBFloat16, DType::kFloat16});
    that(parts_.eps >= 0 && parts_.eps <= FLT_MAX, "eps must be finite and not negative, got ", parts_.eps);
    MlaLayout layout = sizes();
    layout.dtype = parts_.kv_up.dtype;
    layout.eps = static_cast<float>(parts_.eps);
    layout.interleaved = parts_.rope_interleaved;
    const auto add = [&](Section section, bool present) { layout.sections |= present ? 1U << section : 0; };
    add(MlaLayout::kOnes, true);
    add(MlaLayout::kZeros, true);
    add(MlaLayout::kKeys, true);
    add(MlaLayout::kDown, std::holds_alternative<Tensor>(parts_.qkv_down));
    add(MlaLayout::kUp, std::holds_alternative<Tensor>(parts_.q_up));
    for (const auto& [name, tensor, section] : vectors_of(parts_)) {
      if (!tensor) continue;
      add(section, true);
      dtype(name, *tensor, {layout.dtype, DType::kFloat32});
      const Shape one = tensor->rank() == 0 ? Shape{} : Shape{1};
      placed(name, *tensor, section == MlaLayout::kCacheScale ? one : Shape{layout.elements(section)});
    }
    layout.arrange();
    return layout;
  }

 private:
  [[nodiscard]] MlaLayout sizes() const {
    const Shape down = matrix_shape("qkv_down", parts_.qkv_down);
    const Shape up = matrix_shape("q_up", parts_.q_up);
    const Shape keys = matrix_shape("kv_up", parts_.kv_up);
    range("num_heads", parts_.num_heads, 1, kMaxSize);
    MlaLayout layout{.hidden = down[1], .query_rank = parts_.q_norm.numel(), .latent = parts_.kv_norm.numel()};
    layout.heads = parts_.num_heads;
    layout.rotary = down[0] - layout.query_rank - layout.latent;
    multiple("D, the columns of qkv_down,", layout.hidden, 64);
    multiple("Q, the length of q_norm,", layout.query_rank, 64);
    multiple("L, the length of kv_norm,", layout.latent, 64);
    multiple("R, the rows of qkv_down less the lengths of q_norm and kv_norm,", layout.rotary, 32);
    that(up[0] % layout.heads == 0 && up[1] == layout.query_rank, "q_up must be [", layout.heads, " * (P + R), ",
         layout.query_rank, "], got ", up);
    layout.nope = up[0] / layout.heads - layout.rotary;
    multiple("P, the rows of q_up for each head less R,", layout.nope, 32);
    that(keys[0] % layout.heads == 0 && keys[0] / layout.heads >= layout.nope && keys[1] == layout.latent,
         "kv_up must be [", layout.heads, " * (", layout.nope, " + V), ", layout.latent, "], got ", keys);
    return layout;
  }

  [[nodiscard]] Shape matrix_shape(std::string_view name, const MlaProjection& projection) const {
    const auto* quantized = std::get_if<QuantizedWeight>(&projection);
    const Tensor& memory = quantized != nullptr ? quantized->storage() : std::get<Tensor>(projection);
    const Shape shape = quantized != nullptr ? quantized->shape() : memory.shape;
    device(name, memory, parts_.kv_up.device);
    that(shape.rank() == 2 && shape[0] <= kMaxSize && shape[1] <= kMaxSize, name,
         " must be a matrix with at most 2^29 rows and columns, got ", shape);
    if (quantized == nullptr) {
      dtype(name, memory, {parts_.kv_up.dtype});
    } else {
      that(WeightLayout::of(*quantized).columns.first == 0, name,
           " must be a whole projection, got a row-parallel shard that starts inside a group of scales");
      that(!WeightLayout::of(*quantized).is_reordered, name, " must have no group_index");
    }
    return shape;
  }

  void multiple(std::string_view what, int64_t size, int64_t step) const {
    that(size > 0 && size % step == 0, what, " must be a positive multiple of ", step, ", got ", size);
  }

  const MlaWeightParts& parts_;
};

void check_positive(const DeviceCall& call, std::string_view name, const std::optional<Tensor>& scale) {
  if (!scale) return;
  std::vector<float> values(scale->numel());
  call.read(call.contiguous(*scale, DType::kFloat32), values.data());
  for (const float value : values) {
    Check("MlaWeights").that(value > 0 && is_finite(value), name, " must be finite and positive, got ", value);
  }
}

/// [H, L, P]: for each head, the transpose of its key rows.
Tensor key_rows(const Tensor& kv_up, const MlaLayout& layout) {
  Tensor keys = kv_up;
  keys.shape = {layout.heads, layout.latent, layout.nope};
  keys.strides = {kv_up.shape[0] / layout.heads * kv_up.strides[0], kv_up.strides[1], kv_up.strides[0]};
  return keys;
}

/// Returns the projection if it is quantized, and otherwise copies it to `to`.
std::optional<QuantizedWeight> keep(const DeviceCall& call, const MlaProjection& projection, void* to) {
  if (const auto* quantized = std::get_if<QuantizedWeight>(&projection)) return *quantized;
  pack_f16_weights(call, repeat(std::get<Tensor>(projection), 0, 1), projection_layout(call), to);
  return std::nullopt;
}

}  // namespace

MlaWeights::MlaWeights(const Context& context, const MlaWeightParts& parts) {
  const MlaLayout layout = PartsCheck(parts).layout();
  const DeviceCall call(context, parts.kv_up.device);
  check_positive(call, "kv_cache_scale", parts.kv_cache_scale);
  check_positive(call, "q_scale", parts.q_scale);

  layout.describe(packed_);
  const Tensor& storage = packed_.storage = call.allocate(DType::kUInt8, {layout.offsets[MlaLayout::kEnd]});
  call.fill_zero(narrow(storage, 0, 0, layout.offsets[MlaLayout::kKeys]));
  const std::vector<float> ones(layout.elements(MlaLayout::kOnes), 1);
  call.write(ones.data(), std::ssize(ones) * size_of(DType::kFloat32), layout.find(storage, MlaLayout::kOnes));
  for (const auto& [name, tensor, section] : vectors_of(parts)) {
    if (!tensor) continue;
    call.copy(*tensor,
              Tensor::contiguous(layout.find(storage, section), DType::kFloat32, tensor->shape, call.device()));
  }
  pack_f16_weights(call, key_rows(parts.kv_up, layout), key_layout(call), layout.find<void>(storage, MlaLayout::kKeys));
  packed_.qkv_down = keep(call, parts.qkv_down, layout.find<void>(storage, MlaLayout::kDown));
  packed_.q_up = keep(call, parts.q_up, layout.find<void>(storage, MlaLayout::kUp));
  call.synchronize();
}

MlaWeights::MlaWeights(Packed packed) : packed_(std::move(packed)) {
  const MlaLayout layout = MlaLayout::of(packed_);
  const bool fits = layout.has(MlaLayout::kKeys) && packed_.storage.numel() == layout.offsets[MlaLayout::kEnd] &&
                    layout.has(MlaLayout::kDown) != packed_.qkv_down.has_value() &&
                    layout.has(MlaLayout::kUp) != packed_.q_up.has_value();
  Check("MlaWeights").that(fits, "the storage and the projections must be those that the descriptor was made for");
}

}  // namespace narrows
