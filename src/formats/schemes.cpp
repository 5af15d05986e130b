#include "formats/schemes.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <utility>

#include "core/check.h"

namespace narrows {
namespace {

// LightLLM's names.
constexpr std::array<std::pair<std::string_view, Scheme>, 6> kAliases = {{
    {"triton-fp8w8a8-pertensor", Scheme::kFp8PerTensor},
    {"fp8w8a8-pertensor", Scheme::kFp8PerTensor},
    {"triton-fp8w8a8-pt", Scheme::kFp8PerTensor},
    {"fp8w8a8-pt", Scheme::kFp8PerTensor},
    {"fp8w8a8", Scheme::kFp8PerChannel},
    {"fp8w8a8-b128", Scheme::kFp8Block},
}};

}  // namespace

Scheme parse_scheme(std::string_view name) {
  std::string lower(name);
  std::transform(lower.begin(), lower.end(), lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  for (const SchemeDescriptor& row : kSchemes) {
    if (row.name == lower) return row.scheme;
  }
  for (const auto& [alias, scheme] : kAliases) {
    if (alias == lower) return scheme;
  }
  if (lower == "w8a8") throw std::invalid_argument("scheme 'w8a8' is ambiguous: choose w8a8_dynamic or w8a8_static");
  const std::string choices = schemes_where([](const SchemeDescriptor&) { return true; });
  throw std::invalid_argument(concat("scheme must be one of ", choices, ", got '", name, "'"));
}

std::string_view scheme_name(Scheme scheme) { return describe(scheme).name; }

std::span<const SchemeDescriptor> detail::scheme_descriptors() { return kSchemes; }

Scheme with_row_scales(Scheme scheme) {
  const SchemeDescriptor& own = describe(scheme);
  if (own.weight.block_rows() != 0) return scheme;
  for (const SchemeDescriptor& row : kSchemes) {
    if (row.weight.block.kind == Granularity::Kind::kRow && row.weight.type == own.weight.type &&
        row.activation.type == own.activation.type && row.activation.is_static == own.activation.is_static) {
      return row.scheme;
    }
  }
  throw std::invalid_argument(concat(own.name, " has no form with a scale for each row"));
}

std::string schemes_where(bool (*predicate)(const SchemeDescriptor&)) {
  std::string names;
  for (const SchemeDescriptor& row : kSchemes) {
    if (predicate(row)) names.append(names.empty() ? "" : ", ").append(row.name);
  }
  return names;
}

std::string list_group_sizes(const GroupSpec& groups) {
  std::string sizes = concat(groups.min_size);
  for (int64_t size = 2 * groups.min_size; size <= groups.max_size; size *= 2) {
    sizes += concat(size == groups.max_size ? " or " : ", ", size);
  }
  return sizes;
}

}  // namespace narrows
