// The limits of the operators that decoder_blocks calls, which it checks for all blocks before it writes anything.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace narrows::detail {

/// moe_route's.
inline constexpr int kMaxRoutedExperts = 2048;
inline constexpr int kMaxTopK = 32;

/// gqa_attention's checks of its position and window, under the name `op`.
void check_gqa_range(std::string_view op, int64_t pages, int64_t position, int64_t tokens,
                     std::optional<int64_t> window);

}  // namespace narrows::detail
