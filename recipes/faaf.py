"""FAAF: teach a model to slow a group down when its members' beliefs clash.

deepspeed recipes/faaf.py --ds zero3.json                           # a short demonstration
deepspeed recipes/faaf.py --ds zero3.json --model M --data rows.jsonl
deepspeed recipes/faaf.py --ds zero3.json --terms conditioned       # or unconditioned: the two ablations

The method itself is engine/frictive/methods/faaf.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("faaf")
