"""A Bradley-Terry reward model, saved for AutoModelForSequenceClassification.

deepspeed recipes/reward.py --ds zero3.json   # a short demonstration
deepspeed recipes/reward.py --ds zero3.json --model M --data rows.jsonl --center-rewards 0.01

The method itself is engine/frictive/methods/reward.py.
"""

from frictive.cli import recipe

if __name__ == "__main__":
    recipe("reward")
