# The FAAF paper's settings. docs/scale.md lists where ours differ.
# The paper starts from an SFT model: train llama3-8b-sft.yaml first, and pass its result as --model.
model: meta-llama/Meta-Llama-3-8B-Instruct
lora_r: 8
lora_alpha: 32
lora_targets: [q_proj, k_proj, v_proj]
learning_rate: 5.0e-7
batch_size: 8
max_steps: 2000
max_length: 2048
