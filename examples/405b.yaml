# For a model that takes minutes to load: only what can move the time of one long call.
#   tune --model llama3.1:405b --prompt "Explain the following code:" --prompt-file big.py \
#        --space examples/405b.yaml --trials 12
num_ctx: auto
num_gpu: auto
num_batch: [512, 2048]
quantization: auto
gpus: auto
split_mode: [layer, tensor]
launch_queues: auto
speculation: auto
draft_model: auto
draft_depth: auto
