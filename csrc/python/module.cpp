// What Python needs that is no tensor operator. Importing it loads the operators' library.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/recipe.h"
#include "ops/queries.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  using torchfp8::ops::BuildInfo;
  py::class_<BuildInfo>(module, "BuildInfo")
      .def_readonly("cuda_architectures", &BuildInfo::cuda_architectures)
      .def_readonly("cublaslt_version", &BuildInfo::cublaslt_version)
      .def_readonly("cpu_kernels", &BuildInfo::cpu_kernels);
  module.def("build_info", &torchfp8::ops::build_info);
  module.def("route", &torchfp8::ops::route);
  module.def("presets", [] { return torchfp8::kPresets; });
}
