/* The part of NVIDIA's driver API that the launcher uses, so that no toolkit is needed. It is all in CUDA 12.0. */
#include <stddef.h>

typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUmod_st *CUmodule;
typedef struct CUstream_st *CUstream;

typedef struct {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra;
  struct CUkern_st *kern;
  CUcontext ctx;
} CUDA_KERNEL_NODE_PARAMS;

enum {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_STUB_LIBRARY = 34,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_INVALID_DEVICE = 101,
  CUDA_ERROR_INVALID_IMAGE = 200,
  CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
  CUDA_ERROR_JIT_COMPILER_NOT_FOUND = 221,
  CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
  CUDA_ERROR_JIT_COMPILATION_DISABLED = 223,
};
enum { CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76 };
enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DEFAULT = 0, CU_EVENT_DISABLE_TIMING = 2 };
#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

/* Each function's exported name and parameters. All return a CUresult. */
#define TROPC_DRIVER_FUNCTIONS(F)                                                                              \
  F(cuInit, unsigned)                                                                                          \
  F(cuDeviceGet, CUdevice *, int)                                                                              \
  F(cuDeviceGetAttribute, int *, unsigned, CUdevice)                                                           \
  F(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                                           \
  F(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                                    \
  F(cuCtxGetCurrent, CUcontext *)                                                                              \
  F(cuCtxPushCurrent_v2, CUcontext)                                                                            \
  F(cuCtxPopCurrent_v2, CUcontext *)                                                                           \
  F(cuCtxSynchronize, void)                                                                                    \
  F(cuModuleLoadData, CUmodule *, const void *)                                                                \
  F(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                                 \
  F(cuModuleUnload, CUmodule)                                                                                  \
  F(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                                      \
  F(cuMemFree_v2, CUdeviceptr)                                                                                 \
  F(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                                         \
  F(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                                               \
  F(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                          \
  F(cuMemsetD32Async, CUdeviceptr, unsigned, size_t, CUstream)                                                 \
  F(cuStreamCreate, CUstream *, unsigned)                                                                      \
  F(cuStreamDestroy_v2, CUstream)                                                                              \
  F(cuStreamIsCapturing, CUstream, unsigned *)                                                                 \
  F(cuStreamSynchronize, CUstream)                                                                             \
  F(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                            \
  F(cuEventCreate, CUevent *, unsigned)                                                                        \
  F(cuEventDestroy_v2, CUevent)                                                                                \
  F(cuEventElapsedTime, float *, CUevent, CUevent)                                                             \
  F(cuEventRecord, CUevent, CUstream)                                                                          \
  F(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,          \
    CUstream, void **, void **)                                                                                \
  F(cuGraphCreate, CUgraph *, unsigned)                                                                        \
  F(cuGraphDestroy, CUgraph)                                                                                   \
  F(cuGraphAddKernelNode_v2, CUgraphNode *, CUgraph, const CUgraphNode *, size_t,                              \
    const CUDA_KERNEL_NODE_PARAMS *)                                                                           \
  F(cuGraphAddEventRecordNode, CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUevent)                   \
  F(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                                   \
  F(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS *)              \
  F(cuGraphExecDestroy, CUgraphExec)                                                                           \
  F(cuGraphLaunch, CUgraphExec, CUstream)
