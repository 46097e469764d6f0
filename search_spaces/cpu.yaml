# For a machine without a GPU, or to see what its processors can do alone.
num_gpu: 0
num_ctx: auto
num_batch: auto
num_thread: auto
use_mmap: auto
quantization: auto
flash_attention: auto
kv_cache_type: auto
draft_num_predict: auto
speculation: auto
cache_ram: auto
ctx_checkpoints: auto
draft_model: auto
draft_depth: auto
draft_cutoff: auto
swa_full: auto
