// Makes Python functions of kernels. It declares the few functions of Python's stable interface
// that it calls, so Python's headers need not be installed or read.
#include <exception>
#include <utility>

extern "C" {
long long PyLong_AsLongLong(void*);
double PyFloat_AsDouble(void*);
void* PyErr_Occurred();
void PyErr_SetString(void*, const char*);
void Py_IncRef(void*);
void* PyCFunction_NewEx(void*, void*, void*);
}

static void* (*address_of)(void* tensor);
static void* error_class;
static std::exception_ptr error_of_a_thread;

// Call it in a `catch`, in code that threads share.
static inline void keep_error() {
    #pragma omp critical
    error_of_a_thread = std::current_exception();
}

template <class T> static inline T argument(void* object) {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(address_of(object));
    else if constexpr (std::is_integral_v<T>) return T(PyLong_AsLongLong(object));
    else return T(PyFloat_AsDouble(object));
}

template <class... T> struct Arguments {
    template <size_t... I> static void pass(void (*kernel)(T...), void** given, std::index_sequence<I...>) {
        [kernel](T... values) { if (!PyErr_Occurred()) kernel(values...); }(argument<T>(given[I])...);
    }
};

template <class... T> static inline void pass(void (*kernel)(T...), void** given, intptr_t count) {
    if (count != sizeof...(T)) PyErr_SetString(error_class, "a kernel got the wrong arguments");
    else Arguments<T...>::pass(kernel, given, std::index_sequence_for<T...>());
}

template <auto kernel> static void* call(void* none, void** given, intptr_t count) {
    try {
        pass(kernel, given, count);
        if (error_of_a_thread) std::rethrow_exception(std::exchange(error_of_a_thread, nullptr));
    } catch (const std::exception& error) {
        PyErr_SetString(error_class, error.what());
    }
    if (PyErr_Occurred()) return nullptr;
    Py_IncRef(none);
    return none;
}

struct Method {  // PyMethodDef, for a function with METH_FASTCALL
    const char* name;
    void* (*pointer)(void*, void**, intptr_t);
    int flags = 0x80;
    const char* doc = nullptr;
};

static Method* method(int index);

extern "C"
#ifdef _WIN32
__declspec(dllexport)
#endif
void* torchgrid_kernel(int index, void* (*address)(void*), void* error, void* none) {
    address_of = address;
    error_class = error;
    return PyCFunction_NewEx(method(index), none, nullptr);
}
