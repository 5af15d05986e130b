// The validation of sparse MLA's arguments. Each check throws std::invalid_argument for a bad one.
#pragma once

#include "core/sequence_check.h"
#include "narrows/sparse_mla.h"

namespace narrows {

void check_sparse_mla(const SparseMlaArguments& arguments, const SparseMlaResult& result);
void check_sparse_mla_plan(const Tensor& q, const SparseMlaLengths& lengths, const SparseMlaOptions& options,
                           const SparseMlaSources& sources, const Tensor& storage);

/// The arguments that describe one cache, and their names.
struct CacheArguments : KeyArguments {
  std::string_view indices_name;
  const std::optional<Tensor>& indices;
  std::string_view format_name;
  std::optional<std::string_view> format;
  bool slot_mode;                 // As its argument says. A call without sequences overrides that.
  std::string_view in_slot_mode;  // How a message names that argument.
};

CacheArguments kv_arguments(const SparseMlaArguments& arguments);
/// `compressed_kv` is set.
CacheArguments compressed_arguments(const SparseMlaArguments& arguments);

/// These three take checked arguments. There are no sequences in slot mode.
int64_t key_dims(const SparseMlaArguments& arguments);
SparseMlaSources sources_of(const SparseMlaArguments& arguments);
std::optional<int64_t> sequences_of(const Tensor& q, const SparseMlaLengths& lengths);

}  // namespace narrows
