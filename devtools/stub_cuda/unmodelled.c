// Calls of the CUDA runtime that the stubs do not model. Each fails, so that no work escapes the
// log, and so that the real library never sees a stub's handle.
#include "stubs.h"

#define FAIL(name) int name() { return refuse(__func__, 801); } // cudaErrorNotSupported

FAIL(cudaDeviceCanAccessPeer)
FAIL(cudaDeviceEnablePeerAccess)
FAIL(cudaDeviceGetDefaultMemPool)
FAIL(cudaDeviceGetGraphMemAttribute)
FAIL(cudaDeviceGetPCIBusId)
FAIL(cudaDeviceSetGraphMemAttribute)
FAIL(cudaFreeAsync)
FAIL(cudaGetSymbolAddress)
FAIL(cudaGraphAddNode)
FAIL(cudaGraphConditionalHandleCreate)
FAIL(cudaGraphNodeGetDependencies)
FAIL(cudaGraphRetainUserObject)
FAIL(cudaHostRegister)
FAIL(cudaHostUnregister)
FAIL(cudaIpcCloseMemHandle)
FAIL(cudaIpcGetEventHandle)
FAIL(cudaIpcGetMemHandle)
FAIL(cudaIpcOpenEventHandle)
FAIL(cudaIpcOpenMemHandle)
FAIL(cudaKernelSetAttributeForDevice)
FAIL(cudaLaunchHostFunc)
FAIL(cudaLibraryGetKernel)
FAIL(cudaLibraryLoadData)
FAIL(cudaLibraryUnload)
FAIL(cudaMallocAsync)
FAIL(cudaMemPoolGetAttribute)
FAIL(cudaMemPoolSetAccess)
FAIL(cudaMemPoolSetAttribute)
FAIL(cudaMemPoolTrimTo)
FAIL(cudaMemcpyPeerAsync)
FAIL(cudaMemcpyToSymbol)
FAIL(cudaMemset)
FAIL(cudaProfilerStart)
FAIL(cudaProfilerStop)
FAIL(cudaStreamAddCallback)
FAIL(cudaStreamBeginCaptureToGraph)
FAIL(cudaStreamUpdateCaptureDependencies)
FAIL(cudaUserObjectCreate)
FAIL(cudaUserObjectRelease)

// torch asks for many functions that it can do without, so this leaves no error behind.
int cudaGetDriverEntryPointByVersion() { return 801; }
