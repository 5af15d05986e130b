// The checks of decoder_blocks.
#pragma once

#include "narrows/decoder.h"

namespace narrows {

/// Refuses whatever one of the blocks' operators would, so that none fails after another has written to the cache.
void check_decoder(const DecoderArguments& arguments);

}  // namespace narrows
