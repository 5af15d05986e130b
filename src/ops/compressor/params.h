// The compressor's parameters, and the index arithmetic that its kernels share.
//
// A group is `ratio` consecutive tokens of a request, which are pooled into one latent. Its members are the tokens in
// its softmax: its own and, with overlap, those of the previous group. Members from earlier calls are read from the
// state, a paged ring buffer for each request.
//
// Lengths, positions and block numbers come from device tensors that the host cannot check, so each is clamped where it
// is read.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// One request's part of a call. All its positions fit an int.
struct CompressorRequest {
  int index = 0;
  int first_row = 0;
  int rows = 0;
  int start = 0;
  int first_group = 0;
  int groups = 0;  // Those that this call finishes.
};

/// The group behind one output row.
struct TokenGroup {
  CompressorRequest request;
  int position = -1;  // Of its first token.

  [[nodiscard]] NARROWS_INLINE bool is_padding() const { return position < 0; }
};

/// The D values and D logits that a token contributes to a group.
struct GroupMember {
  Floats values;  // Null if the member is left out.
  Floats logits;
  const float* bias = nullptr;  // May be null.

  [[nodiscard]] NARROWS_INLINE bool exists() const { return values.data != nullptr; }
};

struct StoredToken {
  Floats kv;
  Floats gate;
  float* state = nullptr;  // Null if there is nothing to store.
};

struct CompressorState {
  float* data = nullptr;  // Null for a ratio of 1.
  int64_t blocks = 0;
  int64_t block_stride = 0;
  int64_t row_stride = 0;
  FastDivmod block_rows{1};
  const int32_t* table = nullptr;
  FastDivmod table_width{1};

  /// The tokens that a request can keep.
  [[nodiscard]] NARROWS_INLINE int64_t capacity() const { return int64_t{block_rows.value()} * table_width.value(); }

  /// Null if the position has no block.
  [[nodiscard]] NARROWS_INLINE float* row(int request, int position) const {
    const int page = block_rows.divide(position);
    const int entry = page - table_width.divide(page) * table_width.value();
    const int64_t block = table[int64_t{request} * table_width.value() + entry];
    if (block < 0 || block >= blocks) return nullptr;
    return data + block * block_stride + (position - page * block_rows.value()) * row_stride;
  }
};

struct CompressorParams {
  SequenceRows tokens;
  const int32_t* start_positions = nullptr;
  Floats kv;
  Floats gate;  // Null for a ratio of 1.
  int64_t kv_stride = 0;
  int64_t gate_stride = 0;
  const float* position_bias = nullptr;
  CompressorState state;

  FastDivmod ratio{1};
  bool overlap = false;
  int64_t columns = 0;  // D.
  RmsNorm norm;

  int64_t result_rows = 0;
  void* latent = nullptr;  // Of the type of the norm's weight.
  int32_t* positions = nullptr;
  int32_t* token_index = nullptr;

  [[nodiscard]] NARROWS_INLINE bool is_gated() const { return ratio.value() > 1; }
  [[nodiscard]] NARROWS_INLINE int64_t width() const { return overlap ? 2 * columns : columns; }
  [[nodiscard]] NARROWS_INLINE int members() const { return overlap ? 2 * ratio.value() : ratio.value(); }

  [[nodiscard]] NARROWS_INLINE CompressorRequest request(int index) const {
    const auto first_row = static_cast<int>(clamped<int64_t>(tokens.starts[index], 0, tokens.rows));
    const auto end_row = static_cast<int>(clamped<int64_t>(tokens.starts[index + 1], first_row, tokens.rows));
    const int start = larger(start_positions[index], 0);
    const int rows = smaller(end_row - first_row, INT32_MAX - start);
    const int first_group = ratio.divide(start);
    return {index, first_row, rows, start, first_group, ratio.divide(start + rows) - first_group};
  }

  /// `ordinal` counts from the first group that the request finishes in this call.
  [[nodiscard]] NARROWS_INLINE TokenGroup group(const CompressorRequest& owner, int64_t ordinal) const {
    if (ordinal < 0 || ordinal >= owner.groups) return {};
    return {owner, (owner.first_group + static_cast<int>(ordinal)) * ratio.value()};
  }

  /// With overlap, the previous group's tokens come first, and contribute their first D columns. The group's own
  /// contribute their last D.
  [[nodiscard]] NARROWS_INLINE GroupMember member(const TokenGroup& token_group, int index) const {
    const int offset = overlap ? index - ratio.value() : index;
    const int position = token_group.position + offset;
    if (position < 0) return {};
    const int64_t column = overlap && offset >= 0 ? columns : 0;
    const float* bias =
        position_bias == nullptr ? nullptr : position_bias + (offset < 0 ? index : offset) * width() + column;
    if (position >= token_group.request.start) {
      const int64_t row = token_group.request.first_row + (position - token_group.request.start);
      return {kv.from(row * kv_stride + column), gate.from(row * gate_stride + column), bias};
    }
    const float* old = state.row(token_group.request.index, position);
    if (old == nullptr) return {};
    return {{old + column}, {old + width() + column}, bias};
  }

  NARROWS_INLINE void write_indices(int64_t row, const TokenGroup& token_group) const {
    positions[row] = token_group.position;
    token_index[row] =
        token_group.is_padding()
            ? -1
            : token_group.request.first_row + (token_group.position - token_group.request.start + ratio.value() - 1);
  }

  /// Whether the store loops over the ring buffers' rows, because there are fewer of those than tokens in the call.
  [[nodiscard]] NARROWS_INLINE bool stores_by_request() const {
    return state.capacity() < tokens.rows && state.capacity() * tokens.sequences < tokens.rows;
  }

  /// The bound on stored_token's index.
  [[nodiscard]] NARROWS_INLINE int64_t max_stored() const {
    if (!is_gated() || tokens.sequences == 0) return 0;
    return stores_by_request() ? state.capacity() * tokens.sequences : tokens.rows;
  }

  [[nodiscard]] NARROWS_INLINE StoredToken stored_token(int index) const {
    const bool by_request = stores_by_request();
    const auto capacity = static_cast<int>(smaller(state.capacity(), tokens.rows));
    const CompressorRequest owner =
        request(by_request ? index / capacity : static_cast<int>(tokens.sequence_of(index)));
    const int offset = by_request ? owner.rows - 1 - index % capacity : index - owner.first_row;
    if (offset < larger(owner.rows - capacity, 0) || offset >= owner.rows) return {};
    const int64_t row = owner.first_row + offset;
    return {kv.from(row * kv_stride), gate.from(row * gate_stride), state.row(owner.index, owner.start + offset)};
  }
};

/// Maps output rows to their groups. The rows must come in ascending order.
class GroupCursor {
 public:
  NARROWS_INLINE TokenGroup at(const CompressorParams& params, int64_t row) {
    while (row >= first_row_ + request_.groups && next_ < params.tokens.sequences) {
      first_row_ += request_.groups;
      request_ = params.request(next_++);
    }
    return params.group(request_, row - first_row_);
  }

 private:
  CompressorRequest request_;
  int64_t first_row_ = 0;
  int next_ = 0;
};

inline constexpr int64_t kMaxCompressorColumns = 4096;
inline constexpr int kMaxGpuMembers = 256;

// Every kernel pools all groups before it stores any token, since a store may overwrite a member in the ring buffer.

template <cpu::Isa kIsa>
void compress_kv_cpu(const Context& context, const CompressorParams& params);
void compress_kv_cuda(const DeviceCall& call, const CompressorParams& params);
void compress_kv_sm90(const DeviceCall& call, const CompressorParams& params);

}  // namespace narrows
