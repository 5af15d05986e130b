// quantize and dequantize against the reference kernels, bit for bit.
#include <limits>
#include <utility>

#include "core/check.h"
#include "core/views.h"
#include "formats/codes.h"
#include "formats/floats.h"
#include "support/forced.h"
#include "support/harness.h"

namespace narrows::test {
namespace {

constexpr CodeType kPlainTypes[] = {CodeType::kInt8, CodeType::kInt4, CodeType::kFp8, CodeType::kHiFloat8};

/// The host tensors of one contiguous matrix.
struct Case {
  CodeFormat format;
  Tensor x;
  Tensor values;
  Tensor scale;
  std::optional<Tensor> zero_point;

  Case(const CodeFormat& code_format, Tensor floats, DType scale_dtype)
      : format(code_format),
        x(std::move(floats)),
        values(host_tensor(values_dtype(format.type), values_shape(format, x.shape))),
        scale(random_floats(scale_dtype, scale_shape(format, x.shape), 0.001F, 0.1F)) {
    if (is_mx(format.type)) scale = host_tensor(DType::kUInt8, scale.shape);
  }
};

/// Random values with a zero row, and optionally the other values that need care.
Tensor make_input(DType dtype, const Shape& shape, bool finite) {
  Tensor x = random_floats(dtype, shape, -3, 3);
  for (int64_t column = 0; shape[0] > 1 && column < shape[1]; ++column) store_float(x.data, dtype, column, 0);
  using Limits = std::numeric_limits<float>;
  int64_t index = x.numel() - 1;
  for (const float value : {Limits::quiet_NaN(), -Limits::infinity(), Limits::denorm_min(), -0.0F, 6e4F}) {
    if (!finite) store_float(x.data, dtype, index, value);
    index = index * 3 / 4;
  }
  return x;
}

class Quantize : public TargetTest {
 protected:
  static void check_dynamic(const Case& host, bool round_up, Placement placement) {
    quantize(Forced(context(), "quantize"), host.x, host.format, host.values, host.scale, round_up);
    const Tensor values = poisoned(host.values.dtype, host.values.shape, placement);
    const Tensor scale = poisoned(host.scale.dtype, host.scale.shape, placement);
    quantize(context(), upload(host.x, placement), host.format, values, scale, round_up);
    EXPECT_TRUE(same_bits(scale, host.scale));
    EXPECT_TRUE(same_bits(values, host.values));
  }

  static void check_static(const Case& host, Placement placement) {
    quantize_with_scale(Forced(context(), "quantize"), host.x, host.format, host.scale, host.zero_point, host.values);
    const Tensor values = poisoned(host.values.dtype, host.values.shape, placement);
    quantize_with_scale(context(), upload(host.x, placement), host.format, upload(host.scale, placement),
                        zero_point(host), values);
    EXPECT_TRUE(same_bits(values, host.values));
  }

  static void check_dequantize(const Case& host, Placement placement) {
    const Tensor want = host_tensor(host.x.dtype, host.x.shape);
    dequantize(Forced(context(), "dequantize"), host.values, host.format, host.scale, host.zero_point, want);
    const Tensor out = poisoned(want.dtype, want.shape, placement);
    dequantize(context(), upload(host.values, placement), host.format, upload(host.scale, placement), zero_point(host),
               out);
    EXPECT_TRUE(same_bits(out, want));
  }

  /// Cycles through the options, so that a few shapes reach all their pairs.
  void check(const CodeFormat& format, const Shape& shape) {
    SCOPED_TRACE(concat(code_type_name(format.type), ' ', shape, ", variant ", ++variant_));
    const Placement placement = kPlacements[variant_ / 3 % 3];
    const bool mx = is_mx(format.type);
    const DType scale_dtype = !mx && variant_ % 5 == 0 ? DType::kFloat16 : DType::kFloat32;
    Case host(format, make_input(kFloatTypes[variant_ % 3], shape, variant_ % 7 > 1), scale_dtype);
    if (!mx) {
      if (format.type == CodeType::kInt8 && variant_ % 2 == 0) {
        host.zero_point = random_codes(DType::kInt8, host.scale.shape);
      }
      check_static(host, placement);
      check_dequantize(host, placement);
      host.zero_point.reset();
    }
    check_dynamic(host, variant_ % 5 == 1, placement);
    if (mx) check_dequantize(host, placement);
  }

 private:
  static std::optional<Tensor> zero_point(const Case& host) {
    return host.zero_point ? std::optional(upload(*host.zero_point)) : std::nullopt;
  }

  int variant_ = 0;
};

TEST_P(Quantize, EveryGranularity) {
  for (const CodeType type : kPlainTypes) {
    for (const Granularity granularity :
         {Granularity::row(), Granularity::tensor(), Granularity::group(7), Granularity::group(32),
          Granularity::group(128), Granularity::tile(3, 20), Granularity::tile(128, 128)}) {
      for (const Shape& shape : {Shape{1, 2}, {5, 62}, {9, 256}, {131, 144}}) check({type, granularity}, shape);
    }
  }
}

TEST_P(Quantize, MxBlocks) {
  for (const CodeType type : {CodeType::kMxFp8, CodeType::kMxFp4}) {
    for (int64_t rows = 1; rows <= 9; ++rows) check({type, std::nullopt}, {rows, 32 * (10 - rows)});
  }
}

TEST_P(Quantize, EveryTailOfAVector) {
  for (int64_t columns = 1; columns <= 66; ++columns) {
    check({kPlainTypes[columns % 4], std::nullopt}, {2, columns % 4 == 1 ? 2 * columns : columns});
  }
}

TEST_P(Quantize, LongRowsAndLargeScaleGroups) {
  for (const int64_t columns : {1024, 4096, 4100, 17408, 70000}) {
    for (const CodeType type : kPlainTypes) check({type, std::nullopt}, {2, columns});
  }
  check({CodeType::kFp8, Granularity::tensor()}, {300, 400});
  check({CodeType::kInt4, Granularity::tile(290, 300)}, {300, 400});
}

/// The formats of `linear`, which have a GPU kernel of their own.
const CodeFormat kLinearFormats[] = {
    {CodeType::kInt8, std::nullopt}, {CodeType::kFp8, std::nullopt}, {CodeType::kFp8, Granularity::group(128)}};

TEST_P(Quantize, FewRowsOfActivations) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const CodeFormat& format : kLinearFormats) {
      for (const int64_t columns : {8, 264, 4232, 8200, 32768}) {
        SCOPED_TRACE(concat(dtype, ' ', code_type_name(format.type), ' ', columns));
        check_dynamic(Case(format, make_input(dtype, {7, columns}, false), DType::kFloat32), false, kPlacements[0]);
      }
    }
  }
}

TEST_P(Quantize, ManyRowsOfActivations) {
  const Tensor x = make_input(DType::kBFloat16, {515, 4232}, false);
  for (const CodeFormat& format : kLinearFormats) {
    SCOPED_TRACE(code_type_name(format.type));
    check_dynamic(Case(format, x, DType::kFloat32), false, kPlacements[0]);
  }
}

TEST_P(Quantize, EveryAmax) {
  constexpr int64_t kRows = 256;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (int64_t first = 0; first < 0x8000; first += kRows) {
      // Each row has the next magnitude, and then ever smaller ones of either sign.
      const Tensor x = host_tensor(dtype, {kRows, 8});
      for (int64_t i = 0; i < x.numel(); ++i) {
        const int64_t magnitude = std::max<int64_t>(first + i / 8 - i % 8 * 131, 0);
        static_cast<uint16_t*>(x.data)[i] = static_cast<uint16_t>(magnitude | (i % 3 == 0 ? 0x8000 : 0));
      }
      for (const CodeType type : {CodeType::kInt8, CodeType::kFp8}) {
        check_dynamic(Case({type, std::nullopt}, x, DType::kFloat32), false, kPlacements[0]);
      }
    }
  }
}

TEST_P(Quantize, NarrowScaleGroupsInLongRows) {
  for (const CodeType type : kPlainTypes) {
    for (const int64_t width : {1, 2, 6, 24, 100, 128, 130}) {
      check({type, Granularity::group(width)}, {3, 2400});
      check({type, Granularity::tile(2, width)}, {3, 1026});
      check({type, Granularity::tile(2, 2 * width)}, {600, 2 * width});
    }
  }
}

TEST_P(Quantize, RefusesBadOutputsBeforeWritingThem) {
  const Tensor x = upload(random_floats(DType::kFloat32, {2, 4}));
  const Tensor scale = poisoned(DType::kFloat32, {2});
  Tensor values = poisoned(DType::kInt8, {2, 8});
  const auto run = [&] { quantize(context(), x, {}, values, scale); };
  EXPECT_TRUE(refuses("quantize: values must have shape [2, 4], got [2, 8]", run));
  values.shape[1] = 4;
  values.strides[1] = 2;
  EXPECT_TRUE(refuses("quantize: values must have evenly spaced rows with no gaps in them, got strides [8, 2]", run));
  EXPECT_TRUE(same_bits(scale, poisoned(DType::kFloat32, {2})));
}

NARROWS_TEST_ON(Quantize, all_targets());

}  // namespace
}  // namespace narrows::test
