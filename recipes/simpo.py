"""SimPO: prefer the chosen reply by a margin, with no reference model.

deepspeed recipes/simpo.py --ds zero3.json   # a short demonstration
deepspeed recipes/simpo.py --ds zero3.json --model M --data rows.jsonl --beta 2 --simpo-gamma 1

The method itself is engine/frictive/methods/simpo.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("simpo")
