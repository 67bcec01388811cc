#include <cmath>

#include "check.h"

static void unscale_ones(int64_t size, int64_t grad_type, int64_t add_type, int64_t out_type) {
  const auto grad = ones(grad_type, size), add_to = ones(add_type, size), expected = ones(out_type, size);
  std::vector<uint8_t> out(expected.size());
  const fpmix_unscale_item item{grad.data(), add_to.data(), out.data(), size, grad_type, add_type, out_type};
  const float scale = add_type ? 2 : 1;
  uint8_t found_inf = 1;
  float norm;
  CHECK(!fpmix_unscale(&item, 1, &scale, &scale, &found_inf, &norm, &context));
  CHECK(out == expected && !found_inf && norm == float(std::sqrt(double(size))));
}

TEST(unscale_stays_inside_its_buffers) {
  for (int64_t size : {0, 1, 7, 16, 17, 2049, 65537}) {
    unscale_ones(size, FPMIX_F64, FPMIX_F64, FPMIX_F64);
    for (int64_t grad : {FPMIX_F32, FPMIX_F16, FPMIX_BF16}) {
      for (int64_t add : {FPMIX_NONE, FPMIX_F32, FPMIX_F16, FPMIX_BF16}) {
        for (int64_t out : {FPMIX_NONE, FPMIX_F32, FPMIX_BF16}) unscale_ones(size, grad, add, out);
      }
    }
  }
}

TEST(unscale_refuses_before_it_writes) {
  float value = 8, scale = 2, norm;
  uint8_t found_inf;
  const fpmix_unscale_item good{&value, nullptr, &value, 1, FPMIX_F32, FPMIX_NONE, FPMIX_F32};
  std::vector<fpmix_unscale_item> bad(5, good);
  bad[0].size = -1;
  bad[1].grad = nullptr;
  bad[2].grad_type = 99;
  bad[3].out_type = FPMIX_F64;
  bad[4].add_type = FPMIX_F32;
  for (const fpmix_unscale_item& item : bad) {
    const fpmix_unscale_item items[] = {good, item};
    CHECK(fpmix_unscale(items, 2, &scale, &scale, &found_inf, &norm, nullptr) && value == 8);
  }
  CHECK(fpmix_unscale(&good, 1, nullptr, &scale, &found_inf, &norm, nullptr));
#ifndef FPMIX_EMULATED
  const fpmix_unscale_item twice[] = {good, good};
  CHECK(!fpmix_unscale_overlaps(twice, 1) && fpmix_unscale_overlaps(twice, 2));
#endif
}

TEST(unscale_takes_more_items_than_fit_one_launch) {
  std::vector<float> values(196, 2);
  std::vector<fpmix_unscale_item> items;
  for (float& value : values) items.push_back({&value, nullptr, &value, 1, FPMIX_F32, FPMIX_NONE, FPMIX_F32});
  const float scale = 2;
  uint8_t found_inf;
  float norm;
  CHECK(!fpmix_unscale(items.data(), items.size(), &scale, &scale, &found_inf, &norm, &context));
  CHECK(norm == 14 && values == std::vector<float>(196, 1));
}

TEST(update_scale_backs_off) {
  float scale = 8;
  std::vector<int32_t> counters{5, 1, 0, 0};
  const uint8_t found_inf = 1;
  const fpmix_scale_rule rule{2, 0.5, 1, 16, 10, 1, 1};
  CHECK(!fpmix_update_scale(&scale, counters.data(), &found_inf, &rule, &context));
  CHECK(scale == 4 && counters == std::vector<int32_t>({0, 0, 1, 1}));
  CHECK(fpmix_update_scale(&scale, nullptr, &found_inf, &rule, &context));
}
