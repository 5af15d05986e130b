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

}  // namespace

WeightParts random_parts(const WeightKind& kind, int64_t n, int64_t k) {
  const CodeType type = describe(kind.scheme).weight.type;
  WeightLayout layout;
  layout.scheme = kind.scheme;
  layout.rows = n;
  layout.stored_columns = round_up(k, larger<int64_t>(kind.group_size, 1));
  layout.scales = ScaleLayout::of(describe(kind.scheme).weight);
  WeightParts parts;
  parts.scheme = kind.scheme;
  parts.values = random_codes(type == CodeType::kFp8 ? DType::kFloat8E4M3 : DType::kInt8, {n, layout.stored_columns});
  parts.scale = random_floats(DType::kFloat32, layout.scale_shape(), 0.002F, 0.01F);
  if (type == CodeType::kInt4) {
    for (int8_t& code : std::span(static_cast<int8_t*>(parts.values.data), parts.values.numel())) code >>= 4;
  }
  if (kind.group_size != 0) {
    const Shape shape = {n, layout.stored_columns / kind.group_size};
    parts.group_scale = kind.float_groups ? random_floats(DType::kFloat32, shape, -9, 9) : random_integers(shape, 15);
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

LayerTest::Layer LayerTest::random_layer(const WeightKind& kind, const Shape& mnk, DType dtype, Placement placement) {
  const WeightParts parts = random_parts(kind, mnk[1], mnk[2]);
  const Tensor x = random_floats(dtype, {mnk[0], parts.values.shape[1]});
  const Tensor bias = random_floats(dtype, {mnk[1]});
  const Tensor want = host_tensor(DType::kFloat32, {mnk[0], mnk[1]});
  Context reference = context();
  // The scalar kernel would take seconds on the GPU's large cases. The CPU's fast ones are checked against it.
  reference.gemm_backend = mnk.product() < (1 << 24) ? GemmBackend::kReference : GemmBackend::kNative;
  linear(reference, {x, pack_weight(reference, parts), bias, want});
  const bool fp8 = parts.values.dtype == DType::kFloat8E4M3;
  return {{upload(x, placement), pack_weight(context(), upload(parts)), upload(bias, placement), {}},
          want,
          allowed_share(fp8 || kind.float_groups, fp8, GetParam().device)};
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
