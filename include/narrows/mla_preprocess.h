// From a layer's hidden states to the queries and the cache of multi-head latent attention, in its absorbed form.
// See docs/ops/mla-preprocess.md, which also names the sizes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "narrows/context.h"
#include "narrows/tensor.h"
#include "narrows/weight.h"

namespace narrows {

/// A quantized weight, or a matrix of the activations' type.
using MlaProjection = std::variant<Tensor, QuantizedWeight>;

/// The vectors have the activations' type, or float32.
struct MlaWeightParts {
  /// [Q + L + R, D]: the rows of q_a_proj, and then those of kv_a_proj_with_mqa.
  MlaProjection qkv_down;
  /// [Q].
  Tensor q_norm;
  /// [H · (P + R), Q].
  MlaProjection q_up;
  /// [L].
  Tensor kv_norm;
  /// [H · (P + V), L]. Its type, bfloat16 or float16, is that of the activations.
  Tensor kv_up;
  int64_t num_heads = 0;
  std::optional<Tensor> q_norm_bias;
  std::optional<Tensor> qkv_down_bias;
  std::optional<Tensor> q_up_bias;
  /// One element and [H], for an int8 cache.
  std::optional<Tensor> kv_cache_scale;
  std::optional<Tensor> q_scale;
  double eps = 1e-6;
  /// Whether the weights keep the members of a rotary pair next to each other. Results always have them in halves.
  bool rope_interleaved = true;
};

/// One layer's immutable weights, repacked for their device. Copies share its memory, as it shares that of its
/// quantized projections.
class MlaWeights {
 public:
  /// For language bindings. Opaque, and meaningful only to the build of the library that made it: never store it.
  struct Packed {
    Tensor storage;
    std::array<int64_t, 16> descriptor{};
    std::optional<QuantizedWeight> qkv_down;
    std::optional<QuantizedWeight> q_up;
  };

  /// For load time: it allocates, and on a GPU it waits for the stream.
  MlaWeights(const Context& context, const MlaWeightParts& parts);
  explicit MlaWeights(Packed packed);

  [[nodiscard]] const Packed& packed() const { return packed_; }

 private:
  Packed packed_;
};

enum class CacheLayout { kRow, kNz };

/// Accepts "row" and "nz".
CacheLayout parse_cache_layout(std::string_view name);

struct MlaPreprocessArguments {
  /// [N, D].
  Tensor hidden;
  /// [N, R] or [N, R / 2], of the activations' type or float32. Both are unset for no rotation.
  std::optional<Tensor> cos;
  std::optional<Tensor> sin;
  /// int32 or int64 [N]. A slot outside the cache writes nothing.
  Tensor slot_mapping;
  /// [blocks, S, L + R], or uint8 [blocks, S, 656]. With a rope_cache, [blocks, S, L], which may be int8.
  Tensor kv_cache;
  /// [blocks, S, R].
  std::optional<Tensor> rope_cache;
  CacheLayout cache_layout = CacheLayout::kRow;
};

/// Contiguous, and of the activations' type, except that `q` is int8 if kv_cache is.
struct MlaPreprocessResult {
  /// [N, H, L + R], or [N, H, L] with a rope_cache.
  Tensor q;
  /// [N, H, R], exactly if there is a rope_cache.
  std::optional<Tensor> q_rope;
  /// [N, Q], if wanted: the low-rank query after its norm.
  std::optional<Tensor> q_down;
};

void mla_preprocess(const Context& context, const MlaWeights& weights, const MlaPreprocessArguments& arguments,
                    const MlaPreprocessResult& out);

}  // namespace narrows
