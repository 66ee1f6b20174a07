#include "cpu/dispatch.h"

#include <cstdlib>
#include <vector>

#include "core/attributes.h"
#include "cpu/run.h"

namespace prae::cpu {

// clang-format off
namespace baseline { extern const Loops kLoops; }  // SSE2 or NEON
namespace avx2 { extern const Loops kLoops; }
namespace avx512 { extern const Loops kLoops; }
// clang-format on

namespace {

const Loops& select_loops() {
  std::vector<const Loops*> usable{&baseline::kLoops};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    usable.push_back(&avx2::kLoops);
  }
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    usable.push_back(&avx512::kLoops);
  }
#endif
  const char* requested = std::getenv("PRAE_DEPLOY_SIMD");
  if (!requested || !*requested) return *usable.back();
  std::string names;
  for (const Loops* loops_variant : usable) {
    if (std::string(requested) == loops_variant->name) return *loops_variant;
    names += std::string(names.empty() ? "" : ", ") + loops_variant->name;
  }
  throw_invalid_argument("PRAE_DEPLOY_SIMD is ", requested, ", but this processor runs only ",
                         names);
}

}  // namespace

const Loops& loops() {
  static const Loops& chosen = select_loops();
  return chosen;
}

const char* instruction_set() { return loops().name; }

}  // namespace prae::cpu
