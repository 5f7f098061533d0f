"""ReTAS: teach a model to place blame the same way from any role. SFT, then GRPO; the same command resumes either.

deepspeed recipes/retas.py --ds zero3.json   # a short demonstration
deepspeed recipes/retas.py --ds zero3.json --config recipes/presets/qwen3-4b-retas.yaml --data trajectories.jsonl
deepspeed recipes/retas.py --ds zero3.json --attribution-weight 0   # or --stages sft: the paper's ablations

The method itself is engine/frictive/papers/retas/method.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("retas")
