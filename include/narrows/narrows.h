// The whole public API.
#pragma once

#include "narrows/cache.h"
#include "narrows/compressor.h"
#include "narrows/context.h"
#include "narrows/engram.h"
#include "narrows/hyper_connections.h"
#include "narrows/indexer.h"
#include "narrows/info.h"
#include "narrows/linear.h"
#include "narrows/mla_preprocess.h"
#include "narrows/moe.h"
#include "narrows/nz.h"
#include "narrows/quantize.h"
#include "narrows/scheme.h"
#include "narrows/sparse_mla.h"
#include "narrows/tensor.h"
#include "narrows/weight.h"
