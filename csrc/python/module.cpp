// What Python needs that is no tensor operator. Importing it loads the operators' library.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/gate_job.h"
#include "core/producer_job.h"
#include "core/recipe.h"
#include "core/rope_job.h"
#include "ops/autograd/cast_spec.h"
#include "ops/support/node_position.h"
#include "ops/support/queries.h"

namespace py = pybind11;

namespace {

using Text = std::optional<std::string_view>;
using SpecTexts = std::tuple<Text, Text, std::string_view>;

// For the input, the weight and the output's gradient: each orientation's scaling, and the report.
std::array<SpecTexts, 3> casts_for(std::string_view recipe, bool grad_input, bool grad_weight) {
  const auto text = [](const std::optional<torchfp8::Scaling>& scaling) {
    return scaling ? Text(to_text(*scaling)) : std::nullopt;
  };
  const auto texts = [&](const torchfp8::ops::CastSpec& spec) {
    return SpecTexts{text(spec.rowwise), text(spec.colwise), spec.report()};
  };
  const auto casts =
      torchfp8::ops::casts_for(torchfp8::parse_recipe(recipe), grad_input, grad_weight);
  return {texts(casts.input), texts(casts.weight), texts(casts.grad_output)};
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using torchfp8::ops::BuildInfo;
  py::class_<BuildInfo>(module, "BuildInfo")
      .def_readonly("cuda_architectures", &BuildInfo::cuda_architectures)
      .def_readonly("cublaslt_version", &BuildInfo::cublaslt_version)
      .def_readonly("cpu_kernels", &BuildInfo::cpu_kernels);
  module.def("build_info", &torchfp8::ops::build_info);
  module.def("cpu_gemm_dtype", &torchfp8::ops::cpu_gemm_dtype);
  module.def("route", &torchfp8::ops::route);
  module.def("grouped_route", &torchfp8::ops::grouped_route);
  module.def("casts_for", &casts_for);
  module.attr("PADDING") = torchfp8::kPadding;
  module.attr("WIDEST_NORM") = torchfp8::kWidestNorm;
  module.attr("NORM_WIDTH_MULTIPLE") = torchfp8::kNormWidthMultiple;
  module.attr("BLOCK") = torchfp8::kBlock;
  module.attr("WIDEST_HEAD") = torchfp8::kWidestHead;
  module.attr("HEAD_MULTIPLE") = torchfp8::kHeadMultiple;
  module.attr("GATE_WIDTH_MULTIPLE") = torchfp8::kGateWidthMultiple;
  module.def("next_node_position", &torchfp8::ops::next_node_position);
  module.def("running_node_position", &torchfp8::ops::running_node_position);
  module.def("presets", [] { return torchfp8::kPresets; });
}
