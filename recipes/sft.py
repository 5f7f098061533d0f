"""Supervised fine-tuning on completions, conversations or the chosen side of FAAF rows.

deepspeed recipes/sft.py --ds zero3.json   # a short demonstration
deepspeed recipes/sft.py --ds zero3.json --model M --data rows.jsonl --lora-r 16

The method itself is engine/frictive/methods/sft.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("sft")
