"""CPUs, memory and GPUs: what there is, and who is using it."""
