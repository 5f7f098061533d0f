# All weights, on 8 GPUs of 80 GiB.
model: Qwen/Qwen3-8B
learning_rate: 1.0e-6
warmup_steps: 20
batch_size: 64
max_length: 2048
