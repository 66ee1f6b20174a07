// A node's attributes in the form common to all bindings, and checked access to them.
#pragma once

#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace prae {

// A double holds every legal int and float exactly. A scalar is a list of one.
using Attributes = std::map<std::string, std::vector<double>>;

enum class AttributeKind { kInt, kFloat, kInts, kFloats };

struct AttributeSpec {
  const char* name;
  AttributeKind kind;
  bool optional = false;  // Newer than format 1, whose files lack it.
};

// An engine stores this beside the attributes: FNV-1a.
inline int compute_checksum(const Attributes& attributes) {
  unsigned hash = 2166136261u;
  for (const auto& [name, values] : attributes) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
    for (size_t n = 0; n < values.size() * sizeof(double); ++n)
      hash = (hash ^ bytes[n]) * 16777619u;
  }
  return int(hash);
}

template <class... Parts>
[[noreturn]] void throw_invalid_argument(const Parts&... parts) {
  std::ostringstream message;
  message.precision(10);
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Every accessor throws std::invalid_argument unless the attribute is present and in range.
class AttributeReader {
 public:
  explicit AttributeReader(const Attributes& attributes) : attributes_(attributes) {}

  template <class T>
  std::vector<T> get_list(const char* name, T low, T high, size_t min_length,
                          size_t max_length) const {
    const auto entry = attributes_.find(name);
    if (entry == attributes_.end()) throw_invalid_argument("the attribute ", name, " is missing");
    const std::vector<double>& values = entry->second;
    if (values.size() < min_length || values.size() > max_length) {
      throw_invalid_argument(name, " must have ", min_length, " to ", max_length, " values, not ",
                             values.size());
    }
    for (const double value : values) {
      if (!(value >= low && value <= high)) {
        throw_invalid_argument(name, " must be from ", low, " to ", high, ", not ", value);
      }
      if (std::is_integral_v<T> && T(value) != value)
        throw_invalid_argument(name, " must be an integer, not ", value);
    }
    return {values.begin(), values.end()};
  }

  template <class T>
  T get_scalar(const char* name, T low, T high) const {
    return get_list(name, low, high, 1, 1)[0];
  }
  bool has(const char* name) const { return attributes_.count(name); }
  float get_fraction(const char* name) const { return get_scalar(name, 0.f, 1.f); }
  bool get_flag(const char* name) const { return get_scalar(name, 0, 1); }

 private:
  const Attributes& attributes_;
};

}  // namespace prae
