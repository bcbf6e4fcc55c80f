// Lets other Python threads run during a call that may block.
#pragma once

#include <Python.h>

#include <future>

namespace kvferry {

// pybind11's gil_scoped_release retakes the GIL in a destructor. At interpreter exit, retaking the GIL unwinds a daemon
// thread, and unwinding out of a destructor aborts the process. This retakes it in ordinary code.
template <typename Call>
auto without_gil(Call call) {
    std::packaged_task<decltype(call())()> task(call);  // keeps the result, or the exception, until the GIL is back
    PyThreadState* thread = PyEval_SaveThread();
    task();
    PyEval_RestoreThread(thread);
    return task.get_future().get();
}

}  // namespace kvferry
