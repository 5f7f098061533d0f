# LoRA on a mixture of experts, the experts included, on one GPU of 80 GiB or more.
model: Qwen/Qwen3-30B-A3B
lora_r: 8
lora_targets: [all-linear, experts]
learning_rate: 2.0e-5
warmup_steps: 20
batch_size: 128
max_length: 2048
