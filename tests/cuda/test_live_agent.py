"""A live agent's cache on the device, against a plain forward on the host."""

import pytest
import torch

import families
import tiny
from frictive.inference.live import Live
from frictive.inference.requests import Decide, Write, answers_of, asking


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_decisions_on_a_growing_dialogue_are_the_models_own(family):
    model = families.model(family)
    tokenizer = tiny.tokenizer()
    live = Live(tiny.save("agent", model), "fp32", shortens=True)
    first_tokens = [tokenizer.encode(word)[0] for word in ("Speak", "Wait")]
    for dialogue in ("Ann: Turn the 7.", "Ann: Turn the 7.\nBo: Why?"):
        chat = asking(dialogue)
        decision, _ = answers_of(live, [Decide(chat), Write(chat, 2)])
        prompt = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            logits = model(input_ids=prompt["input_ids"], use_cache=False).logits[0, -1]
        assert decision.scores == pytest.approx(logits[first_tokens].softmax(0).tolist(), abs=1e-3)
