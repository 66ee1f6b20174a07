// The CPU back end. Every function may be called from several threads at once.
#pragma once

#include "core/problem.h"

namespace prae::cpu {

// Distributes the batch's images over `threads` threads, including the caller's.
void run(const ClusterProblem& problem, int threads = 1);
void run(const MergeProblem& problem, int threads = 1);

// The widest that the processor has, or the one named by the variable PRAE_DEPLOY_SIMD.
const char* instruction_set();

}  // namespace prae::cpu
