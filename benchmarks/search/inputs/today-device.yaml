num_batch: [64, 512]
num_gpu: [null, 0]
quantization: auto
flash_attention: auto
kv_cache_type: [f16, q8_0]
