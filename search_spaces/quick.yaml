# Builds nothing and keeps the model's precision.
num_ctx: auto
num_batch: [64, 256, 1024]
num_gpu: auto
num_thread: auto
flash_attention: auto
