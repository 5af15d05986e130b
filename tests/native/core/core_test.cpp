// Tensor views, strided copies and the thread pool.
#include <algorithm>
#include <atomic>
#include <latch>
#include <numeric>
#include <thread>

#include "core/parallel.h"
#include "core/views.h"
#include "support/harness.h"

namespace narrows::test {
namespace {

Tensor strided(const Shape& shape, const Shape& strides) { return {nullptr, DType::kInt8, {}, shape, strides, {}}; }

TEST(Shape, HoldsTenAxes) {
  Shape shape = {2, 1, 1, 1, 1, 1, 1, 1, 1, 3};
  EXPECT_EQ(shape.product(), 6);
  EXPECT_EQ(shape[-1], 3);
  EXPECT_EQ(Shape().product(), 1);
  EXPECT_TRUE(refuses("narrows: a tensor may have at most 10 axes", [&] { shape.push_back(1); }));
}

TEST(Views, RowsMergeOnlyWhenEvenlySpaced) {
  EXPECT_EQ(row_stride(strided({2, 3, 4}, {30, 10, 1})), 10);
  EXPECT_EQ(row_stride(strided({2, 1, 4}, {10, 999, 1})), 10);
  EXPECT_EQ(row_stride(strided({2, 3, 4}, {0, 0, 1})), 0);
  EXPECT_EQ(row_stride(strided({2, 3, 4}, {31, 10, 1})), std::nullopt);
  EXPECT_TRUE(has_dense_rows(strided({3, 1}, {5, 7})));
  EXPECT_FALSE(has_dense_rows(strided({3, 2}, {1, 3})));
  EXPECT_TRUE(is_contiguous(strided({1, 4}, {99, 1})));
  EXPECT_FALSE(is_contiguous(strided({2, 4}, {5, 1})));
}

TEST(Views, PickTheRightElements) {
  int8_t numbers[24];
  std::iota(std::begin(numbers), std::end(numbers), int8_t{0});
  const Tensor cube = Tensor::contiguous(numbers, DType::kInt8, {2, 3, 4});
  const Tensor corner = narrow(narrow(select(cube, 1), 0, 1, 2), -1, 2, 2);
  const int8_t want[] = {18, 19, 18, 19, 22, 23, 22, 23};
  EXPECT_TRUE(same_bits(repeat(corner, -2, 2), Tensor::contiguous(want, DType::kInt8, {2, 2, 2})));
}

TEST(Views, FollowNegativeStrides) {
  const float numbers[] = {1, 2, 3, 4, 5, 6};
  const float want[] = {6, 5, 4, 3, 2, 1};
  Tensor reversed = Tensor::contiguous(numbers + 5, DType::kFloat32, {2, 3});
  reversed.strides = {-3, -1};
  EXPECT_TRUE(same_bits(reversed, Tensor::contiguous(want, DType::kFloat32, {2, 3})));
}

bool visits_each_index_once(Executor& pool, int64_t count, int64_t grain) {
  std::vector<std::atomic<int>> visits(count);
  for_each_range({&pool, nullptr, {}, {}}, count, grain, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) ++visits[index];
  });
  return std::count(visits.begin(), visits.end(), 1) == count;
}

TEST(ThreadPool, CoversEveryRange) {
  for (const int threads : {1, 2, 5}) {
    const std::unique_ptr<Executor> pool = make_thread_pool(threads);
    EXPECT_EQ(pool->num_threads(), threads);
    for (const int64_t count : {0, 1, 4, 5, 6, 1000}) {
      for (const int64_t grain : {0, 1, 3, 999}) EXPECT_TRUE(visits_each_index_once(*pool, count, grain));
    }
  }
  EXPECT_TRUE(refuses("make_thread_pool: num_threads must be at least 1, got 0", [] { make_thread_pool(0); }));
}

TEST(ThreadPool, RunsRangesAtTheSameTime) {
  const std::unique_ptr<Executor> pool = make_thread_pool(3);
  std::latch all_started(3);
  std::vector<std::thread::id> ids(3);
  for_each_range({pool.get(), nullptr, {}, {}}, 3, 1, [&](int64_t first, int64_t /*last*/) {
    ids[first] = std::this_thread::get_id();
    all_started.arrive_and_wait();
  });
  EXPECT_EQ(std::count(ids.begin(), ids.end(), std::this_thread::get_id()), 1);
}

TEST(ThreadPool, ServesSeveralCallers) {
  const std::unique_ptr<Executor> pool = make_thread_pool(3);
  const auto call_often = [&] {
    for (int call = 0; call < 100; ++call) EXPECT_TRUE(visits_each_index_once(*pool, 50, 1));
  };
  const std::jthread other(call_often);
  call_often();
}

TEST(Devices, AMissingGpuIsAnErrorOfTheMachine) {
  const Device absent{DeviceType::kCuda, 999};
  const Tensor x = Tensor::contiguous(nullptr, DType::kInt8, {16, 32}, absent);
  EXPECT_THROW(to_nz({}, x, reshape(x, {1, 1, 16, 32})), std::runtime_error);
}

}  // namespace
}  // namespace narrows::test
