"""torchfp8 beside its rivals. Run `python -m benchmarks --help` in the repository's root."""
