#include "core/sequence_check.h"

#include "core/portable.h"
#include "core/views.h"

namespace narrows {

bool has_dense_blocks(const Tensor& tensor) { return tensor.numel() <= 1 || is_contiguous(select(tensor, 0)); }

void SequenceCheck::range(std::string_view name, int64_t value, int64_t low, int64_t high) const {
  that(low <= value && value <= high, name, " must be ", low, " to ", high, ", got ", value);
}

void SequenceCheck::placed(std::string_view name, const Tensor& tensor, const Shape& expected) const {
  shape(name, tensor, expected);
  device(name, tensor, device_);
}

void SequenceCheck::integers(std::string_view name, const std::optional<Tensor>& tensor, const Shape& expected) const {
  if (!tensor) return;
  dtype(name, *tensor, {DType::kInt32});
  placed(name, *tensor, expected);
}

int64_t SequenceCheck::integer_rows(std::string_view name, const Tensor& tensor, const Shape& rows) const {
  that(tensor.rank() == rows.rank() + 1, name, " must have the axes ", rows, " and one more, got ", tensor.shape);
  integers(name, tensor, replace_last(rows, 0, {tensor.shape[-1]}));
  return tensor.shape[-1];
}

void SequenceCheck::output(std::string_view name, const Tensor& tensor, DType type, const Shape& expected) const {
  dtype(name, tensor, {type});
  placed(name, tensor, expected);
  contiguous(name, tensor);
}

void SequenceCheck::lengths(const Tensor& q, const std::optional<Tensor>& cu_seqlens_q,
                            const std::optional<Tensor>& q_lens, const std::optional<Tensor>& seq_lens) const {
  that(cu_seqlens_q.has_value() == (q.rank() == 3), "cu_seqlens_q must be given if and only if q is packed as ",
       "[T, H, D], got q of shape ", q.shape);
  if (cu_seqlens_q) {
    that(integer_rows("cu_seqlens_q", *cu_seqlens_q, {}) >= 1, "cu_seqlens_q must have B + 1 entries, got none");
  }
  integers("seq_lens", seq_lens, {count_sequences(q, cu_seqlens_q)});
  integers("q_lens", q_lens, {count_sequences(q, cu_seqlens_q)});
}

void SequenceCheck::pages(std::string_view name, const Tensor& keys) const {
  that(keys.shape[1] >= 1 && keys.shape[1] <= kMaxPage, "the page size of ", name, " must be 1 to ", kMaxPage, ", got ",
       keys.shape[1]);
  that(has_dense_blocks(keys), name, " must have contiguous pages, got strides ", keys.strides);
}

void SequenceCheck::key_layout(const KeyArguments& keys, const Tensor& q, int64_t sequences) const {
  const Shape& axes = keys.keys.shape;
  if (keys.block_table) {
    that(!keys.starts, keys.table_name, " and ", keys.starts_name, " cannot both be given");
    integer_rows(keys.table_name, *keys.block_table, {sequences});
    that(axes.rank() == 3, keys.name, " must be [blocks, P, W] with ", keys.table_name, ", got ", axes);
    pages(keys.name, keys.keys);
  } else if (keys.starts) {
    that(q.rank() == 3, keys.starts_name, " needs packed queries, got q of shape ", q.shape);
    integers(keys.starts_name, keys.starts, {sequences + 1});
    that(axes.rank() == 2, keys.name, " must be [keys, W] with ", keys.starts_name, ", got ", axes);
  } else {
    that(q.rank() == 4, keys.table_name, " or ", keys.starts_name, " must be given with packed queries");
    that(axes.rank() == 3 && axes[0] == sequences, keys.name, " must be [B, Sk, W] with B = ", sequences, ", got ",
         axes);
  }
}

void SequenceCheck::plan_storage(std::string_view name, const Tensor& storage, int64_t bytes) const {
  output(name, storage, DType::kUInt8, {bytes});
  that(is_aligned(storage.data, 16), name, " must start at a multiple of 16 bytes");
}

int64_t count_query_rows(const Shape& q) { return replace_last(q, 2).product(); }

}  // namespace narrows
