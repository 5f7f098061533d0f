"""Times a live friction agent's silent decision on each turn of a long conversation.

    python bench/live_agent.py

The cost does not depend on what the model has learnt, so an untrained one is given the profile of one that decides.
"""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer

import machine
from frictive import FrictionAgent
from frictive.config import DEMO_MODEL
from frictive.inference.requests import asking
from frictive.models.agent_profile import AgentProfile
from frictive.papers.faaf.conversation import system_prompt

SPEAKERS = ("Ann", "Ben", "Cal")
SENTENCE = "I think we should turn the card with a letter because it may hide an odd number"
NEAR = 5  # turns on each side of the one that is reported


@dataclass(frozen=True)
class Options:
    model: str = DEMO_MODEL
    turn: int = 50
    """The median time of the turns around this one is reported."""
    words: int = 20
    """In each turn. Each is one token for the default model, and the speaker's name adds three more."""
    output: Path = machine.RESULTS / f"live-agent-{machine.DEVICE.type}.json"


def main(options: Options) -> None:
    random = Random(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    plain = AutoModelForCausalLM.from_pretrained(
        options.model, dtype="float32" if machine.DEVICE.type == "cpu" else "bfloat16"
    )
    with TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        AgentProfile(decides=True).write(Path(folder))
        agent = FrictionAgent(folder, threshold=1)
        seconds = []
        for number in range(options.turn + NEAR):
            text = " ".join(random.choices(SENTENCE.split(), k=options.words))
            began = time.perf_counter()
            decision = agent.observe(SPEAKERS[number % len(SPEAKERS)], text)
            seconds.append(time.perf_counter() - began)
            assert decision.intervention is None

    chat = asking("\n".join(agent.transcript.lines[: options.turn]), system_prompt(AgentProfile()))
    inputs = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, return_tensors="pt")
    result = {
        "seconds": median(seconds[-2 * NEAR - 1 :]),
        "seconds_without_cache": whole_dialogue_seconds(plain.to(machine.DEVICE), inputs.to(machine.DEVICE)),
        "prompt_tokens": inputs["input_ids"].shape[1],
        "dropped_turns": agent.dropped_turns,
    }
    print(result)
    machine.save(options.output, {"options": asdict(options) | {"output": None}, **result, "each_turn": seconds})


@torch.no_grad()
def whole_dialogue_seconds(model: torch.nn.Module, inputs: dict) -> float:
    """What plain `transformers` takes to read the prompt. The first call warms it up."""
    for _ in range(2):
        began = time.perf_counter()
        model(**inputs, logits_to_keep=1, use_cache=False).logits.sum().item()
    return time.perf_counter() - began


if __name__ == "__main__":
    main(tyro.cli(Options))
