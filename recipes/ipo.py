"""IPO: draw the preference margin per token to 1/(2β).

deepspeed recipes/ipo.py --ds zero3.json   # a short demonstration
deepspeed recipes/ipo.py --ds zero3.json --model M --data rows.jsonl --beta 0.5

The method itself is engine/frictive/methods/dpo.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("ipo")
