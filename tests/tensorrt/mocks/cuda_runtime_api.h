// All that TensorRT's headers need of CUDA, for a plugin that runs over the shim.
#pragma once

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
