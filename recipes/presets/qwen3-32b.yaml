# All weights, on 16 GPUs of 80 GiB, or on 8 with --ds zero3-offload.json.
model: Qwen/Qwen3-32B
learning_rate: 1.0e-6
warmup_steps: 20
batch_size: 128
max_length: 2048
