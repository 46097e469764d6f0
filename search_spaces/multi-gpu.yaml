# Which cards are used and how the model is divided among them, at the model's own precision.
num_ctx: auto
num_batch: [512, 1024, 2048]
num_gpu: auto
flash_attention: auto
gpus: auto
rocm_gpus: auto
sched_spread: auto
main_gpu: auto
split_mode: auto
tensor_split: auto
cpu_moe_layers: auto
fit_margin: auto
launch_queues: auto
