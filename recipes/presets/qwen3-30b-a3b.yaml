# All weights of a mixture of experts, on 16 GPUs of 80 GiB.
model: Qwen/Qwen3-30B-A3B
learning_rate: 1.0e-6
warmup_steps: 20
batch_size: 256
max_length: 2048
