"""DPO: prefer the chosen reply, as TRL's DPOTrainer does.

deepspeed recipes/dpo.py --ds zero3.json   # a short demonstration
deepspeed recipes/dpo.py --ds zero3.json --model M --data rows.jsonl --loss robust --label-smoothing 0.1

The method itself is engine/frictive/methods/dpo.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("dpo")
