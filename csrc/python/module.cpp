// What Python needs that is no tensor operator. Importing it loads the operators' library.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/producer_job.h"
#include "core/recipe.h"
#include "ops/autograd/memo_control.h"
#include "ops/support/node_position.h"
#include "ops/support/queries.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  using torchfp8::ops::BuildInfo;
  py::class_<BuildInfo>(module, "BuildInfo")
      .def_readonly("cuda_architectures", &BuildInfo::cuda_architectures)
      .def_readonly("cublaslt_version", &BuildInfo::cublaslt_version)
      .def_readonly("cpu_kernels", &BuildInfo::cpu_kernels);
  module.def("build_info", &torchfp8::ops::build_info);
  module.def("route", &torchfp8::ops::route);
  module.def("open_scope", &torchfp8::ops::open_scope);
  module.def("close_scope", &torchfp8::ops::close_scope);
  module.def("keep_weight_casts", &torchfp8::ops::keep_weight_casts);
  module.def("drop_weight_casts", &torchfp8::ops::drop_weight_casts);
  module.def("release_weight_casts", &torchfp8::ops::release_weight_casts);
  module.attr("WIDEST_NORM") = torchfp8::kWidestNorm;
  module.attr("NORM_WIDTH_MULTIPLE") = torchfp8::kNormWidthMultiple;
  module.def("next_node_position", &torchfp8::ops::next_node_position);
  module.def("running_node_position", &torchfp8::ops::running_node_position);
  module.def("presets", [] { return torchfp8::kPresets; });
}
