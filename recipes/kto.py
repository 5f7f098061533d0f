"""KTO: learn from replies that are each labelled good or bad, as TRL's KTOTrainer does.

deepspeed recipes/kto.py --ds zero3.json   # a short demonstration
deepspeed recipes/kto.py --ds zero3.json --model M --data rows.jsonl --undesirable-weight 1.33

The method itself is engine/frictive/methods/kto.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("kto")
