// The addresses of an operator's arguments, as its kernels want them.
#pragma once

#include <cstdint>
#include <forward_list>
#include <optional>

#include "core/sequence_check.h"
#include "core/sequences.h"
#include "core/views.h"
#include "runtime/device_call.h"

namespace narrows {

/// Hands out the addresses of contiguous arguments, and owns the copies that this takes.
class Inputs {
 public:
  explicit Inputs(const DeviceCall& call) : call_(call) {}

  const Tensor& keep(const Tensor& tensor) {
    return is_contiguous(tensor) ? tensor : copies_.emplace_front(call_.contiguous(tensor));
  }

  /// Leaves the first axis its stride if it can.
  const Tensor& keep_blocks(const Tensor& tensor) { return has_dense_blocks(tensor) ? tensor : keep(tensor); }

  const int32_t* integers(const std::optional<Tensor>& tensor) {
    return tensor ? static_cast<const int32_t*>(keep(*tensor).data) : nullptr;
  }

  /// For arguments that passed SequenceCheck::lengths.
  SequenceRows rows(const Tensor& q, const std::optional<Tensor>& cu_seqlens_q, const std::optional<Tensor>& q_lens) {
    return {.rows = replace_last(q.shape, 2).product(),
            .sequences = count_sequences(q, cu_seqlens_q),
            .starts = integers(cu_seqlens_q),
            .q_lens = integers(q_lens)};
  }

  /// For arguments that passed SequenceCheck::key_layout.
  KeyBlocks blocks(const Shape& keys, const std::optional<Tensor>& block_table, const std::optional<Tensor>& starts) {
    return {.blocks = starts ? 1 : keys[0],
            .block_keys = keys[-2],
            .paged = block_table.has_value(),
            .page_size = FastDivmod(block_table ? static_cast<int>(keys[1]) : 1),
            .block_table = integers(block_table),
            .table_width = block_table ? block_table->shape[1] : 0,
            .starts = integers(starts)};
  }

 private:
  const DeviceCall& call_;
  std::forward_list<Tensor> copies_;
};

}  // namespace narrows
