# The stage before llama3-8b.yaml, for recipes/sft.py. The adapter is the same, so FAAF goes on training it.
model: meta-llama/Meta-Llama-3-8B-Instruct
lora_r: 8
lora_alpha: 32
lora_targets: [q_proj, k_proj, v_proj]
learning_rate: 1.0e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048
