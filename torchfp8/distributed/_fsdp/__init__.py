"""FP8 all-gather under FSDP2."""
