# All weights but the vision tower's, on 8 GPUs of 80 GiB.
# Install flash-linear-attention, or the recurrent layers take more time and memory.
model: Qwen/Qwen3.5-9B
learning_rate: 1.0e-6
warmup_steps: 20
batch_size: 64
max_length: 2048
