// The custom op library: `SessionOptions.register_custom_ops_library` calls `RegisterCustomOps`.

#include "onnxruntime/providers.h"

namespace prae::ort {
namespace {

template <class Node, class Provider>
struct Kernel {
  const Api api;
  const Node node;
  Provider provider;
};

struct NamedOp : CustomOp {
  std::string name;
};

template <class Node, class Provider>
NamedOp describe(const std::string& suffix = "") {
  using NodeKernel = Kernel<Node, Provider>;
  using Op = const CustomOp*;
  // The fields of `PaddedDetections`. Only a head with extras has the last.
  static constexpr ElementType kOutputs[] = {kInt32, kFloat, kFloat, kInt32,
                                             kInt32, kInt32, kFloat};
  NamedOp op{{}, Node::kName + suffix};
  op.version = kApiVersion;
  op.GetName = [](Op self) { return static_cast<const NamedOp*>(self)->name.c_str(); };
  op.GetExecutionProviderType = [](Op) { return Provider::kName; };
  op.GetInputTypeCount = [](Op) -> size_t { return 1; };
  op.GetInputType = [](Op, size_t) { return kAnyType; };
  op.GetInputCharacteristic = [](Op, size_t) { return kVariadic; };
  op.GetInputMemoryType = [](Op, size_t) { return 0; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](Op) { return 1; };
  op.GetVariadicInputHomogeneity = op.GetVariadicOutputHomogeneity = [](Op) { return 0; };
  op.GetOutputTypeCount = [](Op) -> size_t { return std::is_same_v<Node, PNms> ? 5 : 7; };
  op.GetOutputType = [](Op, size_t n) { return kOutputs[n]; };
  op.GetOutputCharacteristic = [](Op, size_t n) { return n == 6 ? kOptional : kRequired; };
  op.CreateKernelV2 = [](Op, const Slot* table, const KernelInfo* info, void** kernel) {
    const Api api{table};
    return run_with_status(api, [&] {
      *kernel = new NodeKernel{api, Node(read_attributes(api, info, Node::attribute_specs())), {}};
    });
  };
  op.KernelComputeV2 = [](void* kernel, KernelContext* context) {
    NodeKernel& node_kernel = *static_cast<NodeKernel*>(kernel);
    return run_with_status(node_kernel.api, [&] {
      node_kernel.provider.run(node_kernel.api, context,
                               bind(node_kernel.api, node_kernel.node, context));
    });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<NodeKernel*>(kernel); };
  return op;
}

template <class Provider>
void describe_all(std::vector<NamedOp>& ops) {
  ops.push_back(describe<PNms, Provider>());
  ops.push_back(describe<CpCluster, Provider>());
  // An ensemble's later nodes are numbered, since each needs a local function of its own.
  constexpr int kMaxNumberedNodes = 16;
  for (int n = 2; n <= kMaxNumberedNodes; ++n) {
    ops.push_back(describe<CpCluster, Provider>(std::to_string(n)));
  }
}

// One domain serves every session, and lives as long as the process.
Domain* make_domain(const Api& api) {
  static std::vector<NamedOp> ops;
  describe_all<CpuProvider>(ops);
#ifdef PRAE_WITH_CUDA
  describe_all<CudaProvider>(ops);
#endif
  Domain* domain;
  check(api, api.CreateCustomOpDomain("trt.plugins", &domain));
  for (const CustomOp& op : ops) check(api, api.CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

#define PRAE_EXPORT extern "C" __attribute__((visibility("default")))

PRAE_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  const Slot* table = base->GetApi(kApiVersion);
  if (!table) {
    const auto create_status = Pointer<Status*(ErrorCode, const char*)>(base->GetApi(1)[0]);
    return create_status(kFail, "prae_deploy's ops need ONNX Runtime 1.16 or later");
  }
  const Api api{table};
  return run_with_status(api, [&] {
    static Domain* const domain = make_domain(api);
    check(api, api.AddCustomOpDomain(options, domain));
  });
}

#ifdef PRAE_WITH_CUDA
// Its presence indicates that this build has the CUDA kernels.
PRAE_EXPORT void prae_has_cuda() {}
#endif

}  // namespace prae::ort
