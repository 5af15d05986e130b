// The validation that operators over sequences of queries and keys share.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/check.h"

namespace narrows {

inline constexpr int64_t kMaxRatio = 128;
inline constexpr int64_t kMaxPage = 1024;

/// Whether each index of the first axis is contiguous.
bool has_dense_blocks(const Tensor& tensor);

/// B, for checked queries, packed or batched.
inline int64_t count_sequences(const Tensor& q, const std::optional<Tensor>& cu_seqlens_q) {
  return cu_seqlens_q ? cu_seqlens_q->shape[0] - 1 : q.shape[0];
}

/// The arguments that say where an operator's keys lie, under the names that it gives them.
struct KeyArguments {
  std::string_view name;
  const Tensor& keys;
  std::string_view table_name;
  const std::optional<Tensor>& block_table;
  std::string_view starts_name;
  const std::optional<Tensor>& starts;
};

/// The checks of a call whose tensors all lie on one device.
class SequenceCheck : public Check {
 public:
  SequenceCheck(std::string_view op, Device device) : Check(op), device_(device) {}

  void range(std::string_view name, int64_t value, int64_t low, int64_t high) const;
  void placed(std::string_view name, const Tensor& tensor, const Shape& expected) const;
  void integers(std::string_view name, const std::optional<Tensor>& tensor, const Shape& expected) const;
  /// The same for a last axis of any length, which it returns.
  int64_t integer_rows(std::string_view name, const Tensor& tensor, const Shape& rows) const;  // NOLINT(*-nodiscard)
  void output(std::string_view name, const Tensor& tensor, DType type, const Shape& expected) const;

  /// The lengths of packed or batched queries.
  void lengths(const Tensor& q, const std::optional<Tensor>& cu_seqlens_q, const std::optional<Tensor>& q_lens,
               const std::optional<Tensor>& seq_lens) const;
  /// Paged, packed or batched keys that go with these queries. Their last axis is left to the caller.
  void key_layout(const KeyArguments& keys, const Tensor& q, int64_t sequences) const;
  void pages(std::string_view name, const Tensor& keys) const;

  void plan_storage(std::string_view name, const Tensor& storage, int64_t bytes) const;

  template <class Value>
  void planned(std::string_view what, const Value& in_plan, const Value& in_call) const {
    that(in_plan == in_call, std::boolalpha, "plan was made for ", what, in_plan, ", but the call has ", in_call);
  }

 private:
  Device device_;
};

/// The rows of packed [T, H, D] or batched [B, S, H, D] queries.
int64_t count_query_rows(const Shape& q);

}  // namespace narrows
