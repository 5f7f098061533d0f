# LoRA, on one GPU of 80 GiB or more.
model: Qwen/Qwen3-8B
lora_r: 16
learning_rate: 2.0e-5
warmup_steps: 20
batch_size: 16
max_length: 2048
