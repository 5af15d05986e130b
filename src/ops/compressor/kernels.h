// The kernels of the compressor. Each pools all groups before it stores any token.
#pragma once

#include "cpu/dispatch.h"
#include "narrows/compressor.h"
#include "ops/compressor/params.h"
#include "runtime/device_call.h"

namespace narrows {

inline constexpr int64_t kMaxCompressorColumns = 4096;
inline constexpr int kMaxSm90Members = 256;

using CompressorKernel = void (*)(const DeviceCall& call, const CompressorParams& params);

/// The operator, with a kernel of the caller's choice.
void compress_kv_with(CompressorKernel kernel, const Context& context, const CompressKvArguments& arguments,
                      const CompressedKv& result);

/// Scalar code for either device.
void compress_kv_reference(const DeviceCall& call, const CompressorParams& params);

/// For a multiple of kFragmentColumns columns, up to kMaxCompressorColumns.
template <cpu::Isa kIsa>
void compress_kv_cpu(const Context& context, const CompressorParams& params);
/// The same, for up to kMaxSm90Members in a group. Every row must start at a multiple of 16 bytes.
void compress_kv_sm90(const DeviceCall& call, const CompressorParams& params);

}  // namespace narrows
