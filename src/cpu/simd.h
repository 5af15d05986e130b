// The vectors of the instruction set that this file is being compiled for.
//
// The linker keeps one copy of each inline function, whichever flags it was compiled with. So code that is compiled
// once per instruction set lives in the namespace cpu::NARROWS_ISA or in an anonymous one, and calls only such code,
// NARROWS_INLINE functions and functions that are compiled elsewhere. That rules out most of the standard library, and
// making or dropping a Tensor.
#pragma once

#if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#include "cpu/isa/avx512_vnni.h"
#elif defined(__AVXVNNI__) && defined(__FMA__) && defined(__F16C__)
#include "cpu/isa/avx_vnni.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "cpu/isa/avx2.h"
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#include "cpu/isa/neon.h"
#else
#include "cpu/isa/portable.h"
#endif

/// Unrolls a loop over registers, whose arrays would otherwise live in memory. With a sanitizer's checks in every copy,
/// that would take minutes to compile.
#ifdef __SANITIZE_ADDRESS__
#define NARROWS_UNROLL _Pragma("GCC unroll 1")
#else
#define NARROWS_UNROLL _Pragma("GCC unroll 16")
#endif

/// Gives an inner loop a function, and so all the registers, of its own.
#define NARROWS_KERNEL __attribute__((noinline))
