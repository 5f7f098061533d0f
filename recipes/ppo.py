"""PPO, with a value head and a reward function or a reward model.

deepspeed recipes/ppo.py --ds zero3.json   # a short demonstration
deepspeed recipes/ppo.py --ds zero3.json --model M --data prompts.jsonl --reward runs/REWARD/model

The method itself is engine/frictive/methods/ppo.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("ppo")
