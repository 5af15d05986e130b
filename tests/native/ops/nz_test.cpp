// to_nz and from_nz against the index formula.
#include <cstring>

#include "support/forced.h"
#include "support/harness.h"

namespace narrows::test {
namespace {

Tensor tile_by_formula(const Tensor& x) {
  Tensor tiled = host_tensor(x.dtype, nz_shape(x.shape, x.dtype));
  const int64_t bytes = size_of(x.dtype);
  const int64_t width = 32 / bytes;
  std::memset(tiled.data, 0, tiled.numel() * bytes);
  for (int64_t index = 0; index < x.numel(); ++index) {
    const int64_t row = index / x.shape[1];
    const int64_t column = index % x.shape[1];
    const int64_t tiled_index = column / width * tiled.strides[0] + row * width + column % width;
    std::memcpy(static_cast<char*>(tiled.data) + tiled_index * bytes, static_cast<char*>(x.data) + index * bytes,
                bytes);
  }
  return tiled;
}

using Nz = TargetTest;

TEST_P(Nz, CopiesBitsBothWays) {
  for (const DType dtype : {DType::kInt8, DType::kInt16}) {
    for (const Shape& shape : {Shape{1, 1}, {16, 32}, {17, 33}, {15, 48}, {130, 272}}) {
      const Tensor x = random_codes(dtype, shape);
      const Tensor want = tile_by_formula(x);
      for (const Placement placement : kPlacements) {
        const Tensor tiled = poisoned(dtype, want.shape, {placement.offset});
        to_nz(context(), upload(x, placement), tiled);
        EXPECT_TRUE(same_bits(tiled, want));
        const Tensor plain = poisoned(dtype, shape);
        from_nz(context(), tiled, plain);
        EXPECT_TRUE(same_bits(plain, x));
      }
    }
  }
}

TEST_P(Nz, SoManyTilesThatAGpuThreadTakesSeveralChunks) {
  const Tensor x = random_codes(DType::kInt16, {GetParam().device.is_cuda() ? 1100 : 50, 2100});
  const Tensor tiled = poisoned(x.dtype, nz_shape(x.shape, x.dtype));
  to_nz(context(), upload(x), tiled);
  EXPECT_TRUE(same_bits(tiled, tile_by_formula(x)));
}

TEST_P(Nz, TheReferenceFollowsTheFormula) {
  const Tensor x = random_codes(DType::kInt16, {17, 33});
  const Tensor tiled = poisoned(x.dtype, nz_shape(x.shape, x.dtype));
  to_nz(Forced(context(), "to_nz"), upload(x, kPlacements[2]), tiled);
  EXPECT_TRUE(same_bits(tiled, tile_by_formula(x)));
  const Tensor plain = poisoned(x.dtype, x.shape);
  from_nz(Forced(context(), "from_nz"), tiled, plain);
  EXPECT_TRUE(same_bits(plain, x));
}

NARROWS_TEST_ON(Nz, all_targets());

}  // namespace
}  // namespace narrows::test
