// Rotary embedding, and the writing and reading of paged caches. See docs/ops/cache.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

/// The angles by which each token turns the last R channels of its rows.
struct RopeAngles {
  /// float32 [T, R / 2].
  Tensor cos;
  Tensor sin;
  /// Pair i is the channels (2i, 2i + 1) of those R, or else (i, R / 2 + i).
  bool interleaved = true;
};

/// Rotates the float `x`, [T, D] or [T, H, D], into the contiguous `out` of the same shape and type, which must not
/// overlap it. `inverse` turns the other way.
void rope(const Context& context, const Tensor& x, const RopeAngles& angles, const Tensor& out, bool inverse = false);

/// Slot σ is place σ % P of page σ / P. Pages are contiguous, and may lie any distance apart.
struct PagedCache {
  /// [blocks, P, W].
  Tensor cache;
  /// Index keys only: [blocks, P], or [blocks, P, D / 32] for the MX types.
  std::optional<Tensor> scale_cache;
  /// Unset for floats, or an attention cache's format such as "v32_fp8", or the code type of index keys such as "int8".
  std::optional<std::string> format;
};

struct WriteCacheArguments {
  /// A float [T, D].
  Tensor x;
  /// int32 or int64 [T]. A slot outside the cache writes nothing.
  Tensor slot_mapping;
  /// A float [D], for an RMS norm.
  std::optional<Tensor> norm_weight;
  double eps = 1e-6;
  std::optional<RopeAngles> angles;
};

/// Normalizes, rotates, encodes and stores each row, in one pass.
void write_cache(const Context& context, const WriteCacheArguments& arguments, const PagedCache& cache);

/// Decodes the rows at `slots`, int32 or int64 of any shape, into the contiguous `out` [..., D]. That is bfloat16, or
/// has the type of a float cache. A slot outside the cache gives zeros.
void read_cache(const Context& context, const PagedCache& cache, const Tensor& slots, const Tensor& out);

/// D, for a cache that is W wide.
int64_t cache_row_size(std::optional<std::string_view> format, int64_t width);

}  // namespace narrows
