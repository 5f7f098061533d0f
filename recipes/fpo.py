"""FPO: teach a model to push back when it should, and only then.

deepspeed recipes/fpo.py --ds zero3.json   # a short demonstration of GRFR
deepspeed recipes/fpo.py --ds zero3.json --method grfr --model M --data contexts.jsonl --scorer JUDGE --reward answer
deepspeed recipes/fpo.py --ds zero3.json --method far  --model M --data contexts.jsonl --scorer JUDGE
deepspeed recipes/fpo.py --ds zero3.json --method fpp  --model M --data pairs.jsonl

The methods themselves are engine/frictive/papers/fpo/methods.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("fpo")
