# All weights, on 8 GPUs of 80 GiB.
model: meta-llama/Meta-Llama-3-8B-Instruct
learning_rate: 1.0e-6
warmup_steps: 20
batch_size: 64
max_length: 2048
