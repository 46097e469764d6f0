# All that decides what fits on one card, and how fast the rest runs from main memory.
num_ctx: auto
num_batch: auto
num_gpu: auto
num_thread: auto
use_mmap: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
cpu_moe_layers: auto
draft_num_predict: auto
speculation: auto
cache_ram: auto
ctx_checkpoints: auto
