"""Small model-written samples, for the demonstrations."""

from pathlib import Path

TRAIN = str(Path(__file__).with_name("friction.jsonl"))
HELD_OUT = str(Path(__file__).with_name("friction_eval.jsonl"))
SILENT = str(Path(__file__).with_name("friction_silent.jsonl"))
SILENT_HELD_OUT = str(Path(__file__).with_name("friction_silent_eval.jsonl"))
CONVERSATION = str(Path(__file__).with_name("conversation.jsonl"))
CONTEXTS = str(Path(__file__).with_name("contexts"))
REPORTS = str(Path(__file__).with_name("reports.json"))
TRAJECTORIES = str(Path(__file__).with_name("trajectories.jsonl"))
AMBIGUOUS = str(Path(__file__).with_name("afb"))
