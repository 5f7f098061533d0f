# QLoRA, on one GPU of 48 GiB or more.
model: Qwen/Qwen3-32B
quantize: nf4
lora_r: 16
learning_rate: 2.0e-5
warmup_steps: 20
batch_size: 64
max_length: 2048
