# Everything that commonly matters. Knobs that don't apply to the machine are left out.
num_ctx: auto
num_batch: auto
num_gpu: auto
num_thread: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
gpus: auto
rocm_gpus: auto
sched_spread: auto
split_mode: auto
tensor_split: auto
cpu_moe_layers: auto
draft_num_predict: auto
speculation: auto
cache_ram: auto
ctx_checkpoints: auto
