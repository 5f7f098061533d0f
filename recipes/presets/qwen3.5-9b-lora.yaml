# LoRA, on one GPU of 80 GiB or more.
# Install flash-linear-attention, or the recurrent layers take more time and memory.
model: Qwen/Qwen3.5-9B
lora_r: 16
learning_rate: 2.0e-5
warmup_steps: 20
batch_size: 16
max_length: 2048
