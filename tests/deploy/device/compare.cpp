// Prints the runner's mismatches for detections that are given as numbers.
//
//   compare EXPECTED.txt [X1 Y1 X2 Y2 SCORE CLASS]...

#include "expectation.h"

int main(int argc, char** argv) {
  std::vector<prae::Detection> actual;
  for (char** row = argv + 2; row < argv + argc; row += 6) {
    const auto parse_field = [&](int index) { return std::stof(row[index]); };
    actual.push_back({{parse_field(0), parse_field(1), parse_field(2), parse_field(3)},
                      parse_field(4),
                      int32_t(parse_field(5))});
  }
  for (const std::string& line : prae::Expectation(argv[1]).find_mismatches(actual)) {
    std::cout << line << '\n';
  }
}
