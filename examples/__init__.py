"""A package only so that the benchmark's `examples.llama` cannot resolve to an installed one."""
