"""Small training runs that a GPU and a CPU can both make, in this process or in another."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import launch
from frictive.rollout.builtin.drawing import DecodeState
from frictive.rollout.sampling import Completion

SCORER = f"{__file__}:scorer"
REWARD = f"{__file__}:reward"
DIALOGUE = f"{__file__}:Dialogue"


class Dialogue:
    """It has no tools. Their schemas are hundreds of tokens, which take minutes in Triton's interpreter."""

    def reset(self):
        pass

    def respond(self, reply):
        return "so"


def reward(completion_ids, **_):
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


def scorer(prompt, reply, row):
    return {"intervened": len(reply) % 2, "quality": 0.8 * (len(reply) % 2)}


@contextmanager
def same_completions_everywhere():
    """The sampler runs, but rounding would change what it draws, so the run goes on with tokens from the seed."""

    def from_seed(turn):
        draws = np.random.default_rng([turn.request.seed, turn.request.index])
        return Completion([*draws.integers(300, 900, 2).tolist(), 2])

    with patch.object(DecodeState, "completion", property(from_seed)):
        yield


def run(words):
    with same_completions_everywhere():
        launch.main(words)


def on_a_cpu(commands):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment = {name: value for name, value in environment.items() if name != "DS_ACCELERATOR"}
    done = subprocess.run(
        [sys.executable, __file__, json.dumps(commands)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def on_two_gpus(commands):
    launch.on_two_ranks(__file__, json.dumps(commands))


def note_prefetching():
    """Writes, after each backward pass, whether ZeRO-3 has the record of a pass by which it prefetches."""
    from frictive.parallel.engine import Engine

    backward = Engine.backward

    def backward_and_note(engine, loss):
        backward(engine, loss)
        if engine._engine.zero_optimization_stage() == 3 and os.environ["RANK"] == "0":
            has_record = engine._engine.optimizer.parameter_offload.get_param_coordinator().is_complete_trace()
            with Path(output_dir, "prefetching.jsonl").open("a") as file:
                print(json.dumps(has_record), file=file)

    Engine.backward = backward_and_note


if __name__ == "__main__":
    note_prefetching()
    for command in json.loads(sys.argv[1]):
        output_dir = command[command.index("--output-dir") + 1]
        with same_completions_everywhere():
            launch.one_of_many(command)
