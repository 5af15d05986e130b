// rope and write_cache against their references, and read_cache against the formats' own decoding.
#include <array>

#include "core/views.h"
#include "formats/cache_formats.h"
#include "support/forced.h"
#include "support/harness.h"

namespace narrows::test {
namespace {

constexpr int64_t kTokens = 5;
/// Two pages of three. The first and the last slot are in use, and two tokens are padding.
constexpr std::array<int32_t, kTokens> kSlots = {5, -1, 0, 6, 2};

class Cache : public TargetTest {
 protected:
  static Tensor slots() { return upload(Tensor::contiguous(kSlots.data(), DType::kInt32, {kTokens})); }

  static RopeAngles angles(int64_t pairs, bool interleaved) {
    return {upload(random_floats(DType::kFloat32, {kTokens, pairs})),
            upload(random_floats(DType::kFloat32, {kTokens, pairs})), interleaved};
  }
};

TEST_P(Cache, RopeEqualsTheReference) {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [width, pairs] : {std::pair{16, 8}, {64, 32}, {208, 48}, {10, 3}}) {
      for (const bool interleaved : {true, false}) {
        const Tensor x = upload(random_floats(dtype, {kTokens, width}));
        const RopeAngles tables = angles(pairs, interleaved);
        const Tensor got = poisoned(dtype, x.shape);
        const Tensor want = poisoned(dtype, x.shape);
        rope(context(), x, tables, got);
        rope(Forced(context(), "rope"), x, tables, want);
        EXPECT_TRUE(same_bits(got, want));
      }
    }
  }
}

/// What sparse_mla would read at kSlots.
Tensor decode_slots(const Tensor& cache, const CacheFormat& format) {
  const CacheRecord record = format.record();
  const PageLayout layout = format.layout(cache.shape[1]);
  Tensor rows = host_tensor(DType::kBFloat16, {kTokens, record.dims});
  for (int64_t index = 0; index < rows.numel(); ++index) {
    const int32_t slot = kSlots.at(index / record.dims);
    uint16_t& value = static_cast<uint16_t*>(rows.data)[index] = 0;
    if (slot < 0 || slot >= 6) continue;
    const uint8_t* page = static_cast<const uint8_t*>(cache.data) + slot / 3 * cache.strides[0];
    value = decode_cache_value(record, page + layout.data(slot % 3), page + layout.scales(slot % 3),
                               static_cast<int>(index % record.dims));
  }
  return rows;
}

TEST_P(Cache, AttentionFormatsEqualTheReferenceAndReadBack) {
  for (const CacheFormat& format : kCacheFormats) {
    for (const DType dtype : kFloatTypes) {
      const Tensor x = upload(random_floats(dtype, {kTokens, format.record().dims}));
      const RopeAngles tables = angles(32, dtype == DType::kBFloat16);
      const Tensor numbers = slots();
      const PagedCache got = {
          poisoned(DType::kUInt8, {2, 3, format.record().token_bytes}), {}, std::string(format.name)};
      write_cache(context(), {x, numbers, {}, 0, tables}, got);

      const Tensor want = poisoned(DType::kUInt8, got.cache.shape);
      write_cache(Forced(context(), "write_cache"), {x, numbers, {}, 0, tables}, {want, {}, got.format});
      EXPECT_TRUE(same_bits(got.cache, want)) << format.name;

      const Tensor rows = poisoned(DType::kBFloat16, x.shape);
      read_cache(context(), got, numbers, rows);
      EXPECT_TRUE(same_bits(rows, decode_slots(download(want), format))) << format.name;
    }
  }
}

TEST_P(Cache, IndexKeysAreThoseOfQuantize) {
  constexpr std::array<int64_t, kTokens> kInOrder = {0, 1, 2, 3, 4};
  const Tensor numbers = upload(Tensor::contiguous(kInOrder.data(), DType::kInt64, {kTokens}));
  for (const std::string name : {"int8", "fp8", "hifloat8", "mxfp8", "mxfp4"}) {
    const CodeFormat format{parse_code_type(name), {}};
    const bool mx = is_mx(format.type);
    for (const int64_t width : {128, mx ? 288 : 7}) {
      const Tensor x = upload(random_floats(DType::kBFloat16, {1, kTokens, width}));
      const auto empty = [&] {
        return PagedCache{poisoned(values_dtype(format.type), values_shape(format, x.shape)),
                          poisoned(mx ? DType::kUInt8 : DType::kFloat16, scale_shape(format, x.shape)), name};
      };
      const PagedCache got = empty();
      const PagedCache want = empty();
      write_cache(context(), {select(x, 0), numbers, {}, 0, {}}, got);
      quantize(context(), x, format, want.cache, *want.scale_cache, mx);
      EXPECT_TRUE(same_bits(got.cache, want.cache)) << name;
      EXPECT_TRUE(same_bits(*got.scale_cache, *want.scale_cache)) << name;

      const Tensor rows = poisoned(DType::kBFloat16, {kTokens, width});
      const Tensor values = poisoned(DType::kBFloat16, x.shape);
      read_cache(context(), got, numbers, rows);
      dequantize(context(), want.cache, format, *want.scale_cache, {}, values);
      EXPECT_TRUE(same_bits(rows, select(values, 0))) << name;
    }
  }
}

TEST_P(Cache, NeoxRopeWhileWritingEqualsRopeFirst) {
  const auto check = [](int64_t dims, DType dtype, int64_t width, const std::optional<std::string>& name) {
    const Tensor x = upload(random_floats(name ? DType::kBFloat16 : dtype, {kTokens, dims}));
    const RopeAngles tables = angles(32, false);
    const auto written = [&](const Tensor& rows, const std::optional<RopeAngles>& rope_tables) {
      PagedCache cache = {poisoned(dtype, {2, 3, width}), {}, name};
      if (name == "int8") cache.scale_cache = poisoned(DType::kFloat32, {2, 3});
      write_cache(context(), {rows, slots(), {}, 0, rope_tables}, cache);
      Tensor values = poisoned(x.dtype, x.shape);
      read_cache(context(), cache, slots(), values);
      return values;
    };
    const Tensor rotated = poisoned(x.dtype, x.shape);
    rope(context(), x, tables, rotated);
    EXPECT_TRUE(same_bits(written(x, tables), written(rotated, {}))) << name.value_or("floats");
  };
  for (const CacheFormat& format : kCacheFormats) {
    check(format.record().dims, DType::kUInt8, format.record().token_bytes, std::string(format.name));
  }
  check(128, DType::kInt8, 128, "int8");
  for (const int64_t dims : {512, 576}) check(dims, DType::kBFloat16, dims, {});
  check(64, DType::kFloat32, 64, {});
}

TEST_P(Cache, TheNormIsCloseToTheReference) {
  for (const int64_t width : {16, 144, 1168, 8192}) {
    const Tensor x = upload(random_floats(DType::kFloat32, {kTokens, width}));
    const Tensor weight = upload(random_floats(DType::kFloat16, {width}));
    const RopeAngles tables = angles(width == 16 ? 8 : 16, width == 16);
    const auto run = [&](const Context& chosen) {
      const PagedCache cache = {poisoned(DType::kFloat32, {2, 3, width}), {}, {}};
      write_cache(chosen, {x, slots(), weight, 0.01, tables}, cache);
      const Tensor rows = poisoned(DType::kFloat32, x.shape);
      read_cache(context(), cache, slots(), rows);
      return download(rows);
    };
    EXPECT_TRUE(close_to(run(context()), run(Forced(context(), "write_cache")), 1e-5F));
  }
}

TEST_P(Cache, AnOddWidthHasOnlyTheReferenceAndADryRunWritesNothing) {
  const Tensor x = upload(random_floats(DType::kFloat32, {kTokens, 10}));
  const RopeAngles tables = angles(3, true);
  const Tensor out = poisoned(x.dtype, x.shape);
  KernelQuery query{.op = "rope", .lists_available = true};
  Context dry = context();
  dry.dry_run = &query;
  rope(dry, x, tables, out);
  EXPECT_EQ(query.available, std::vector<std::string>{"reference"});
  EXPECT_TRUE(same_bits(out, poisoned(x.dtype, x.shape)));
  const Forced vectorized(context(), "rope", x.device.is_cuda() ? "cuda" : "cpu");
  EXPECT_THROW(rope(vectorized, x, tables, out), std::invalid_argument);
}

NARROWS_TEST_ON(Cache, all_targets());

}  // namespace
}  // namespace narrows::test
