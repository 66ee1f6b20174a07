// The part of ONNX Runtime's C API that the ops call, so that building needs none of its headers.
// That API is an append-only table of functions; a test compares these declarations with the
// official header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace prae::ort {

constexpr uint32_t kApiVersion = 16;

struct Status;
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TypeAndShape;
struct CustomOp;

enum ErrorCode { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int { kAnyType = 0, kFloat = 1, kInt32 = 6, kFloat16 = 10 };
enum Arity { kRequired = 0, kOptional = 1, kVariadic = 2 };

// Each function's index in the table, its name and its type.
// clang-format off
#define PRAE_ORT_FUNCTIONS(X)                                                                      \
  X(0, CreateStatus, Status*(ErrorCode, const char*))                                              \
  X(2, GetErrorMessage, const char*(const Status*))                                                \
  X(26, CreateCustomOpDomain, Status*(const char*, Domain**))                                      \
  X(27, CustomOpDomain_Add, Status*(Domain*, const CustomOp*))                                     \
  X(28, AddCustomOpDomain, Status*(SessionOptions*, Domain*))                                      \
  X(51, GetTensorMutableData, Status*(Value*, void**))                                             \
  X(60, GetTensorElementType, Status*(const TypeAndShape*, ElementType*))                          \
  X(61, GetDimensionsCount, Status*(const TypeAndShape*, size_t*))                                 \
  X(62, GetDimensions, Status*(const TypeAndShape*, int64_t*, size_t))                             \
  X(65, GetTensorTypeAndShape, Status*(const Value*, TypeAndShape**))                              \
  X(85, KernelInfoGetAttribute_float, Status*(const KernelInfo*, const char*, float*))             \
  X(86, KernelInfoGetAttribute_int64, Status*(const KernelInfo*, const char*, int64_t*))           \
  X(88, KernelContext_GetInputCount, Status*(const KernelContext*, size_t*))                       \
  X(90, KernelContext_GetInput, Status*(const KernelContext*, size_t, Value**))                    \
  X(91, KernelContext_GetOutput, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)) \
  X(93, ReleaseStatus, void(Status*))                                                              \
  X(99, ReleaseTensorTypeAndShapeInfo, void(TypeAndShape*))                                        \
  X(162, KernelInfoGetAttributeArray_float, Status*(const KernelInfo*, const char*, float*, size_t*))   \
  X(163, KernelInfoGetAttributeArray_int64, Status*(const KernelInfo*, const char*, int64_t*, size_t*)) \
  X(193, KernelContext_GetGPUComputeStream, Status*(const KernelContext*, void**))
// clang-format on

using Slot = void (*)();

template <class Function>
using Pointer = Function*;

struct Api {
  const Slot* table;
#define PRAE_MEMBER(index, name, Type) Pointer<Type> name = Pointer<Type>(table[index]);
  PRAE_ORT_FUNCTIONS(PRAE_MEMBER)
#undef PRAE_MEMBER
};

struct ApiBase {
  const Slot* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  Slot CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Slot KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Arity (*GetInputCharacteristic)(const CustomOp*, size_t);
  Arity (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Slot* table, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
};

}  // namespace prae::ort
