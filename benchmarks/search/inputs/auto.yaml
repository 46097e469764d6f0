num_batch: auto
num_thread: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
