#include "support/layers.h"

#include <cmath>

#include "formats/schemes.h"
#include "formats/weight_layout.h"

namespace narrows::test {
namespace {

Tensor random_integers(const Shape& shape, float largest) {
  Tensor tensor = random_floats(DType::kFloat32, shape, -largest, largest);
  for (float& value : std::span(static_cast<float*>(tensor.data), tensor.numel())) value = std::round(value) + 0.0F;
  return tensor;
}

/// Powers of two, with which every weight is exact in 16 bits. If `far_apart`, every second one is 2^16 times smaller.
Tensor random_powers_of_two(const Shape& shape, bool far_apart) {
  Tensor tensor = random_integers(shape, 2);
  int index = 0;
  for (float& value : std::span(static_cast<float*>(tensor.data), tensor.numel())) {
    value = power_of_two(static_cast<int>(value) - (far_apart && ++index % 2 == 0 ? 16 : 0));
  }
  return tensor;
}

Tensor random_values(CodeType type, const Shape& shape) {
  Tensor values = random_codes(type == CodeType::kFp8 ? DType::kFloat8E4M3 : DType::kInt8, shape);
  for (int8_t& code : std::span(static_cast<int8_t*>(values.data), values.numel())) {
    if (codes_per_byte(type) == 2) code = static_cast<int8_t>(is_integer(type) ? code >> 4 : code & 15);
  }
  return values;
}

Tensor random_group_scales(const WeightKind& kind, const Shape& shape) {
  if (kind.scheme == Scheme::kW4A8Dynamic) {
    return kind.is_general ? random_floats(DType::kFloat32, shape, -9, 9) : random_integers(shape, 15);
  }
  return random_powers_of_two(shape, kind.is_general);
}

}  // namespace

bool WeightKind::quantizes_input() const {
  return describe(scheme).activation.type && !(is_general && describe(scheme).weight.type == CodeType::kFp8);
}

bool WeightKind::has_plain_codes() const {
  return quantizes_input() && codes_per_byte(describe(scheme).weight.type) == 1;
}

WeightParts random_parts(const WeightKind& kind, int64_t n, int64_t k) {
  const CodeType type = describe(kind.scheme).weight.type;
  WeightLayout layout;
  layout.scheme = kind.scheme;
  layout.rows = n;
  layout.stored_columns = round_up(k, larger<int64_t>(kind.group_size, 1));
  layout.scales = ScaleLayout::of(describe(kind.scheme).weight);
  WeightParts parts;
  parts.scheme = kind.scheme;
  parts.values = random_values(type, {n, layout.stored_columns});
  parts.scale = random_floats(DType::kFloat32, layout.scale_shape(), 0.002F, 0.01F);
  if (kind.scheme == Scheme::kFp8Block32 && !kind.is_general) {
    // Codes that stay normal numbers when their scales are folded in.
    for (uint8_t& code : std::span(static_cast<uint8_t*>(parts.values.data), parts.values.numel())) {
      if ((code & 0x7F) < 0x40) code |= 0x30;
    }
  }
  if (kind.group_size != 0) {
    const Shape shape = {n, layout.stored_columns / kind.group_size};
    parts.group_scale = random_group_scales(kind, shape);
    if (kind.has_zero_points) parts.zero_point = random_values(type, shape);
  }
  if (kind.scheme == Scheme::kW8A8Static) {
    parts.input_scale = random_floats(DType::kFloat32, {}, 0.005F, 0.01F);
    parts.input_zero_point = random_integers({}, 100);
  }
  return parts;
}

float allowed_share(bool float_sums, bool fp8, Device device) {
  if (fp8 && device.is_cuda()) return 2e-3F;
  return float_sums ? 1e-5F : 1e-6F;
}

float allowed_share(const QuantizedWeight& weight) {
  const WeightLayout layout = WeightLayout::of(weight);
  const std::optional<CodeType> activations = layout.activation_type();
  return allowed_share(activations != CodeType::kInt8 || layout.is_general, activations == CodeType::kFp8,
                       weight.device());
}

LayerTest::Layer LayerTest::random_layer(const WeightKind& kind, const Shape& mnk, DType dtype, Placement placement) {
  const WeightParts parts = random_parts(kind, mnk[1], mnk[2]);
  const Tensor x = random_floats(dtype, {mnk[0], parts.values.shape[1]});
  const Tensor bias = random_floats(dtype, {mnk[1]});
  const Tensor want = host_tensor(DType::kFloat32, {mnk[0], mnk[1]});
  Context reference = context();
  // The scalar kernel would take seconds on the GPU's large cases. The CPU's fast ones are checked against it.
  reference.gemm_backend = mnk.product() < (1 << 24) ? GemmBackend::kReference : GemmBackend::kNative;
  const QuantizedWeight weight = pack_weight(context(), upload(parts));
  if (dtype == DType::kFloat32 && weight.device().is_cuda() && !WeightLayout::of(weight).activation_type()) {
    for (float& value : std::span(static_cast<float*>(x.data), x.numel()))
      value = decode_bfloat16(encode_bfloat16(value));
  }
  linear(reference, {x, pack_weight(reference, parts), bias, want});
  return {{upload(x, placement), weight, upload(bias, placement), {}}, want, allowed_share(weight)};
}

Tensor LayerTest::Layer::run(DType out_dtype, const Context& with) const {
  LinearArguments call = arguments;
  call.out = poisoned(out_dtype, want.shape);
  linear(with, call);
  return call.out;
}

testing::AssertionResult LayerTest::Layer::is_right(DType out_dtype) const {
  return close_to(run(out_dtype), want, share);
}

}  // namespace narrows::test
