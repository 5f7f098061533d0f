"""GRPO: learn from how a prompt's completions compare.

deepspeed recipes/grpo.py --ds zero3.json   # a short demonstration
deepspeed recipes/grpo.py --ds zero3.json --model M --data prompts.jsonl --reward answer format=0.2

The method itself is engine/frictive/methods/grpo.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("grpo")
