"""ORPO: fine-tune on the chosen reply and raise its odds, with no reference model.

deepspeed recipes/orpo.py --ds zero3.json   # a short demonstration
deepspeed recipes/orpo.py --ds zero3.json --model M --data rows.jsonl --beta 0.1

The method itself is engine/frictive/methods/orpo.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("orpo")
