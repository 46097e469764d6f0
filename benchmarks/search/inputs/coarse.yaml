num_batch: [32, 128, 512]
num_thread: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
