# Everything that commonly matters. Knobs that don't apply to the machine are left out.
num_ctx: auto
num_batch: auto
num_gpu: auto
num_thread: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
