// Compiles only if kernels/cuda_driver.h agrees with NVIDIA's headers.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <type_traits>

#include "cuda_driver.h"

namespace ours = kvferry::cuda;
using ours::Context, ours::Event, ours::Function, ours::Module, ours::Pointer, ours::DriverStream;

// One of NVIDIA's types, as we declare it: an enum is an int, and their attributes are ours.
template <typename T, bool = std::is_enum_v<T>>
struct Plain {
    using type = T;
};
template <typename T>
struct Plain<T, true> {
    static_assert(sizeof(T) == sizeof(int));
    using type = int;
};
template <>
struct Plain<CUmemcpyAttributes_v1> {
    using type = ours::CopyAttributes;
};
template <typename T>
struct Plain<T*, false> {
    using type = typename Plain<T>::type*;
};
template <typename Result, typename... Parameters>
struct Plain<Result(Parameters...), false> {
    using type = typename Plain<Result>::type(typename Plain<Parameters>::type...);
};

#define SAME(theirs, mine) static_assert(std::is_same_v<Plain<theirs>::type, mine>, #theirs);
#define X(name, version, ...) SAME(PFN_##name##_v##version, int (*)(__VA_ARGS__))
KVFERRY_CUDA_CALLS(X)
#undef X
SAME(PFN_cuGetProcAddress_v12000, ours::GetProcAddress)
SAME(PFN_cuMemcpyBatchAsync_v12080, decltype(ours::Driver::batch_12080))
SAME(PFN_cuMemcpyBatchAsync_v13000, decltype(ours::Driver::batch_13000))

#define X(prefix, name, value) static_assert(ours::name == prefix##name, #name);
KVFERRY_CUDA_CONSTANTS(X)

static_assert(sizeof(ours::CopyAttributes) == sizeof(CUmemcpyAttributes_v1));
static_assert(offsetof(ours::CopyAttributes, source_order) == offsetof(CUmemcpyAttributes_v1, srcAccessOrder));
static_assert(offsetof(ours::CopyAttributes, flags) == offsetof(CUmemcpyAttributes_v1, flags));
