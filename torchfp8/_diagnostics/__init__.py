"""Reports on a model or an installation: summary, monitor and the self-check."""
