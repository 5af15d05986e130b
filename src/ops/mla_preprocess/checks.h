// The validation of a call to mla_preprocess.
#pragma once

#include "core/check.h"
#include "ops/mla_preprocess/layout.h"

namespace narrows {

inline constexpr Check kMlaPreprocess("mla_preprocess");

/// The format of a uint8 kv_cache.
inline constexpr std::string_view kMlaFp8Format = "v32_fp8";

void check_call(const MlaLayout& layout, Device device, const MlaPreprocessArguments& arguments,
                const MlaPreprocessResult& out);

}  // namespace narrows
