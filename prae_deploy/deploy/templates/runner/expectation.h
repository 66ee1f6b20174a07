// Compares detections with a test case's expected.txt. `prae-deploy deploy` computes every
// tolerance and documents the file, in prae_deploy/deploy/expectation.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <sstream>

#include "engine.h"

namespace prae {

struct ExpectedDetection : Detection {
  float box_tolerance, score_tolerance;
  bool is_required;

  // False if `actual` has a NaN.
  bool matches(const Detection& actual) const {
    for (int side = 0; side < 4; ++side) {
      if (!(std::abs(actual.box[side] - box[side]) <= box_tolerance)) return false;
    }
    if (!(std::abs(actual.skew - skew) <= box_tolerance)) return false;
    return actual.class_index == class_index && std::abs(actual.score - score) <= score_tolerance;
  }
};

class Expectation {
 public:
  explicit Expectation(const std::filesystem::path& path) {
    std::ifstream file(path);
    size_t row_count = 0;
    file >> row_count >> min_score_ >> max_count_ >> max_mismatches_;
    for (ExpectedDetection row; file && rows_.size() < row_count; rows_.push_back(row)) {
      for (float& coordinate : row.box) file >> coordinate;
      file >> row.score >> row.class_index >> row.box_tolerance >> row.score_tolerance >>
          row.is_required >> row.skew;
    }
    check_condition(!!file, "cannot parse " + path.string());
  }

  size_t count_required() const {
    return std::count_if(rows_.begin(), rows_.end(), [](auto& row) { return row.is_required; });
  }

  // One line for each difference, or none if `actual` passes.
  std::vector<std::string> find_mismatches(const std::vector<Detection>& actual) const {
    std::vector<std::string> mismatches;
    const auto add_mismatch = [&](const char* kind, const Detection& detection) {
      std::ostringstream line;
      line << kind << ' ' << detection;
      mismatches.push_back(line.str());
    };
    for (const ExpectedDetection& row : rows_) {
      const auto is_match = [&](const Detection& detection) { return row.matches(detection); };
      if (row.is_required && std::none_of(actual.begin(), actual.end(), is_match)) {
        add_mismatch("missing", row);
      }
    }
    size_t count = 0;
    for (const Detection& detection : actual) {
      if (detection.score < min_score_) continue;
      ++count;
      const auto is_match = [&](const ExpectedDetection& row) { return row.matches(detection); };
      if (std::none_of(rows_.begin(), rows_.end(), is_match)) add_mismatch("unexpected", detection);
    }
    if (count > max_count_) {
      mismatches.push_back(std::to_string(count) + " detections, expected at most " +
                           std::to_string(max_count_));
    } else if (mismatches.size() <= max_mismatches_) {
      mismatches.clear();
    }
    return mismatches;
  }

 private:
  std::vector<ExpectedDetection> rows_;
  float min_score_ = 0;
  size_t max_count_ = 0, max_mismatches_ = 0;
};

}  // namespace prae
