"""The package's imports, lazy ones included, point down its layers and form no cycle."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up.
LAYERS = [
    ["_torch_compat"],
    ["_native", "_C"],
    ["_scaling", "_recipe"],
    ["_tensor"],
    ["_state"],
    ["_nn"],
    ["_conversion"],
    ["_diagnostics"],
    ["distributed"],
    ["_apply"],
    ["_trl"],
    ["_convert", "_released_names"],
    ["hf", "lightning", "axolotl", "torchtitan", "compat", "testing", "__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def import_graph():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "torchfp8").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                children = {f"{node.module}.{alias.name}" for alias in node.names}
                names |= {child if child in paths else node.module for child in children}
        graph[module] = names & paths.keys() - {module}
    return graph


def test_no_import_cycle():
    graph = import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 40


def test_imports_point_down():
    def height(module):  # The package's own names stand below only the integrations.
        return HEIGHTS[module.split(".")[1]] if "." in module else len(LAYERS) - 1.5

    edges = [(module, each) for module, imported in import_graph().items() for each in imported]
    assert [edge for edge in edges if height(edge[0]) < height(edge[1])] == []


def test_importing_the_package_loads_nothing_slow():
    slow = ("torch._dynamo", "torch.distributed.tensor", "transformers")
    slow += ("axolotl", "diffusers", "torchtitan")
    code = f"import sys, torchfp8; print([name for name in {slow} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
