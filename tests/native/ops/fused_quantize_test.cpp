// rms_norm_quantize and gated_quantize against their references, and as the input of `linear`.
#include "kernels/gemm/operands.h"
#include "support/forced.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

/// Ragged, with two and with four vectors a thread, and too long for one CTA.
const Shape kSizes[] = {{3, 37}, {5, 264}, {2, 8200}, {1, 32776}};
constexpr Scheme kSchemes[] = {Scheme::kW8A8Dynamic, Scheme::kFp8PerChannel, Scheme::kFp8Block};

class FusedQuantize : public LayerTest {
 protected:
  static QuantizedOutput empty_output(Scheme scheme, const Shape& shape) {
    const CodeFormat format = activation_format(scheme);
    return {scheme, poisoned(values_dtype(format.type), shape), poisoned(DType::kFloat32, scale_shape(format, shape))};
  }

  static Tensor real_values(const QuantizedOutput& out) {
    const Tensor floats = poisoned(DType::kFloat32, out.values.shape);
    dequantize(context(), out.values, activation_format(out.scheme), out.scale, std::nullopt, floats);
    return download(floats);
  }
};

TEST_P(FusedQuantize, NormMatchesTheReference) {
  int variant = 0;
  for (const DType dtype : kFloatTypes) {
    for (const Shape& size : kSizes) {
      for (const Placement placement : kPlacements) {
        ++variant;
        RmsNormQuantizeArguments call = {
            .x = upload(random_floats(dtype, size), placement),
            .weight = upload(random_floats(variant % 2 == 0 ? dtype : DType::kFloat32, {size[1]})),
            .out = empty_output(kSchemes[variant / 2 % 3], size),
            .residual = upload(random_floats(dtype, size), placement),
            .residual_out = poisoned(dtype, size),
            .normalized = poisoned(dtype, size)};
        rms_norm_quantize(Forced(context(), "rms_norm_quantize"), call);
        const Tensor sums = download(*call.residual_out);
        const Tensor want = DeviceCall(context(), {}).contiguous(download(*call.normalized), DType::kFloat32);

        call.out = empty_output(call.out.scheme, size);
        call.normalized = poisoned(dtype, size);
        call.residual = call.residual_out = upload(download(*call.residual));
        rms_norm_quantize(context(), call);
        EXPECT_TRUE(same_bits(*call.residual_out, sums)) << dtype << ' ' << size;
        EXPECT_TRUE(close_to(*call.normalized, want, dtype == DType::kFloat32 ? 1e-5F : 8e-3F)) << dtype << ' ' << size;
        const QuantizedOutput apart = empty_output(call.out.scheme, size);
        quantize(context(), *call.normalized, activation_format(apart.scheme), apart.values, apart.scale);
        EXPECT_TRUE(same_bits(call.out.values, download(apart.values))) << dtype << ' ' << size;
        EXPECT_TRUE(same_bits(call.out.scale, download(apart.scale))) << dtype << ' ' << size;
      }
    }
  }
}

TEST_P(FusedQuantize, GatingMatchesTheReference) {
  int variant = 0;
  for (const DType dtype : kFloatTypes) {
    for (const Shape& size : kSizes) {
      for (const Activation activation : {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
        ++variant;
        const Tensor gate_up = upload(random_floats(dtype, {size[0], 2 * size[1]}, -4, 4), kPlacements[variant % 3]);
        const Scheme scheme = kSchemes[variant / 2 % 3];
        const QuantizedOutput want = empty_output(scheme, size);
        const QuantizedOutput got = empty_output(scheme, size);
        gated_quantize(Forced(context(), "gated_quantize"), {gate_up, want, activation, 3.0F});
        gated_quantize(context(), {gate_up, got, activation, 3.0F});
        // An ulp may move a value to the next code.
        EXPECT_TRUE(close_to(real_values(got), real_values(want), scheme == kSchemes[0] ? 0.02F : 0.08F)) << size;
      }
    }
  }
}

TEST_P(FusedQuantize, FeedsLinear) {
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static || !kind.quantizes_input()) continue;
    LinearArguments call = random_layer(kind, {4, 200, 1000}, DType::kBFloat16).arguments;
    RmsNormQuantizeArguments norm = {.x = call.x,
                                     .weight = upload(random_floats(call.x.dtype, {call.x.shape[1]})),
                                     .out = empty_output(kind.scheme, call.x.shape),
                                     .normalized = poisoned(call.x.dtype, call.x.shape)};
    norm.out.prefetch = call.weight;
    rms_norm_quantize(context(), norm);
    const Tensor want = poisoned(DType::kFloat32, {4, 200});
    const Tensor got = poisoned(DType::kFloat32, want.shape);
    linear(context(), {*norm.normalized, call.weight, call.bias, want, std::nullopt, true});
    linear(context(), {norm.out.values, call.weight, call.bias, got, norm.out.scale, true});
    EXPECT_TRUE(same_bits(got, download(want))) << kind.name;
  }
}

NARROWS_TEST_ON(FusedQuantize, all_targets());

}  // namespace
}  // namespace narrows::test
