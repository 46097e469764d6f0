num_batch: [32, 128, 512]
num_thread: [1, 2, 8]
quantization: auto
flash_attention: auto
kv_cache_type: auto
