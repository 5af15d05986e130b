// The arithmetic that maps a tensor to the threads of the quantize kernels. It needs no GPU.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "ops/quantize/cuda/thread_map.h"

namespace narrows::cuda {
namespace {

/// Spread evenly over the orders of magnitude from 1 to 2^bits.
int64_t draw_size(std::mt19937& random, int bits) {
  const int64_t limit = int64_t{1} << std::uniform_int_distribution(0, bits)(random);
  return std::uniform_int_distribution<int64_t>(1, limit)(random);
}

/// A contiguous matrix in tiles.
QuantizeParams tiled_matrix(int64_t rows, int64_t columns, int64_t group_rows, int64_t group_columns) {
  QuantizeParams params;
  params.grid = {.rows = rows,
                 .columns = columns,
                 .matrix_rows = rows,
                 .group_rows = smaller(group_rows, rows),
                 .group_columns = smaller(group_columns, columns),
                 .scale_rows = ceil_div(rows, group_rows),
                 .scale_rows_per_matrix = ceil_div(rows, group_rows),
                 .scale_columns = ceil_div(columns, group_columns),
                 .scale_row_stride = ceil_div(columns, group_columns),
                 .scale_column_stride = 1};
  params.float_stride = params.code_stride = columns;
  return params;
}

/// For each element, the scale index of the scale group that visits it. -1 if none does, and -2 if several do.
std::vector<int64_t> visit_all(const QuantizeParams& params, const ThreadMap& map) {
  std::vector<int64_t> visits(params.grid.rows * params.grid.columns, -1);
  for (int64_t thread = 0; thread < params.grid.groups() * map.chunks * map.lanes; ++thread) {
    const int64_t thread_group = thread / map.lanes;
    const ScaleGroup group = params.grid.group(thread_group / map.chunks);
    const ThreadSlice slice = map.slice(params, group, thread_group % map.chunks, static_cast<int>(thread % map.lanes));
    for (int vector = 0; vector < slice.vectors; ++vector) {
      for (int element = 0; element < (vector + 1 == slice.vectors ? slice.last_size : slice.size); ++element) {
        int64_t& visit = visits.at(slice.float_index + vector * map.float_step + element);
        visit = visit == -1 ? group.scale_index : -2;
      }
    }
  }
  return visits;
}

TEST(QuantizeThreadMap, VisitsEachElementOnceWithItsScale) {
  std::mt19937 random(3);
  for (int draw = 0; draw < 400; ++draw) {
    const bool long_rows = draw % 4 == 0;
    const int64_t rows = draw_size(random, long_rows ? 2 : 8);
    const int64_t columns = draw_size(random, long_rows ? 17 : 11);
    QuantizeParams original = tiled_matrix(rows, columns, draw_size(random, 9), draw_size(random, 18));
    original.dynamic = draw % 3 != 0;
    const QuantizeParams params = as_group_rows(original);
    const ThreadMap map = plan_thread_map(params, draw % 2 == 0 ? 1 : 132);
    ASSERT_LE(map.threads(), ThreadMap::kMaxLanes);
    ASSERT_TRUE(!params.dynamic || map.chunks == 1 || map.lanes > 32)
        << "the amax pass needs a whole CTA for each chunk";
    const std::vector<int64_t> visits = visit_all(params, map);
    for (int64_t index = 0; index < rows * columns; ++index) {
      ASSERT_EQ(visits[index], original.grid.scale_index(index / columns, index % columns)) << "draw " << draw;
    }
  }
}

}  // namespace
}  // namespace narrows::cuda
