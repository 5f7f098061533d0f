# For recipes/retas.py, with all weights, on 8 GPUs of 80 GiB. The model and the rewards' weights are the ReTAS paper's;
# the rest is ours.
model: Qwen/Qwen3-4B
format_weight: 1
attribution_weight: 2
answer_weight: 4
sft_epochs: 2
sft_learning_rate: 1.0e-5
sft_batch_size: 32
learning_rate: 1.0e-6
batch_size: 32
group_size: 8
max_new_tokens: 512
max_length: 2048
