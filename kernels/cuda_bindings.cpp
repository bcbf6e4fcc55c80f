#include "cuda_bindings.h"

#include <pybind11/stl.h>

#include "cuda_stream.h"
#include "gil.h"

// The kernel's source text goes into the module as it is built, so it cannot differ from what the host code included.
#define EMBED(symbol, file)                                                                         \
    asm(".pushsection .rodata\n" #symbol ": .incbin \"kernels/" file "\"\n.byte 0\n.popsection\n"); \
    extern "C" __attribute__((visibility("hidden"))) const char symbol[]
EMBED(kvferry_address_h, "address.h");
EMBED(kvferry_kernel_h, "cuda_kernel.h");
EMBED(kvferry_kernel_cu, "cuda_kernel.cu");

namespace py = pybind11;

namespace kvferry::cuda {
namespace {

template <typename Self, typename Result, typename... Arguments>
auto blocking(Result (Self::*method)(Arguments...)) {
    return [method](Self& self, Arguments... given) { return without_gil([&] { return (self.*method)(given...); }); };
}

template <typename Self, typename Result, typename... Arguments>
auto blocking(Result (Self::*method)(Arguments...) const) {
    return [method](Self& self, Arguments... given) { return without_gil([&] { return (self.*method)(given...); }); };
}

template <typename Self, typename... Arguments>
auto blocking_init() {
    return py::init([](Arguments... given) { return without_gil([&] { return std::make_shared<Self>(given...); }); });
}

}  // namespace

void bind(py::module_& module) {
    module.def("kernel_sources", [] {
        return std::map<std::string, std::string>{{"address.h", kvferry_address_h},
                                                  {"cuda_kernel.h", kvferry_kernel_h},
                                                  {"cuda_kernel.cu", kvferry_kernel_cu}};
    });

    py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
        .def(blocking_init<Gpu, std::string, int>())
        .def("architecture", blocking(&Gpu::architecture))
        .def("bus_id", blocking(&Gpu::bus_id))
        .def("can_batch", blocking(&Gpu::can_batch))
        .def("load_kernel", blocking(&Gpu::load_kernel))
        .def("allocate", blocking(&Gpu::allocate))
        .def("free", blocking(&Gpu::free))
        .def("pin", blocking(&Gpu::pin))
        .def("unpin", blocking(&Gpu::unpin))
        .def("failure", &Gpu::failure)
        .def("close", blocking(&Gpu::close));

    py::class_<ComputeFence, std::shared_ptr<ComputeFence>>(module, "ComputeFence")
        .def(blocking_init<ComputeFence, std::shared_ptr<Gpu>, std::vector<uint64_t>>());

    py::class_<Sizes>(module, "PipelineSizes").def(py::init<uint64_t, uint64_t, unsigned>());

    py::class_<Scheduler, std::shared_ptr<Scheduler>>(module, "CudaScheduler")
        .def(blocking_init<Scheduler, std::shared_ptr<Gpu>, bool, Sizes>())
        .def("close", blocking(&Scheduler::close));

    py::class_<Stream, std::shared_ptr<Stream>>(module, "CudaStream")
        .def(blocking_init<Stream, std::shared_ptr<Scheduler>, std::shared_ptr<Memory>, uint64_t, bool, bool>())
        .def("copy", &Stream::copy)
        .def("launch",
             [](Stream& self, std::shared_ptr<Completions> completions, std::string kind, std::string payload) {
                 self.launch(std::move(completions), {std::move(kind), std::move(payload)});
             })
        .def_readonly("staging_size", &Stream::staging_size)
        .def("close", blocking(&Stream::close));
}

}  // namespace kvferry::cuda
