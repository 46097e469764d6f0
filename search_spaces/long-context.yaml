# Keeps your context, or --min-context if that is more, and makes room for it in other ways.
num_batch: auto
num_gpu: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
num_parallel: auto
sched_spread: auto
cpu_moe_layers: auto
cache_ram: auto
cache_reuse: auto
ctx_checkpoints: auto
checkpoint_spacing: auto
fit_margin: auto
projector_on_gpu: auto
