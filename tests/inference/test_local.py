import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from frictive.inference.access import Access
from frictive.inference.requests import END_OF_QUOTE, Answer, Choose, Write, asking, written

ACCESS = Access(precision="fp32")


def plain_probability(folder, question, reply):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    opening = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    start, ids = len(tokenizer.encode(opening)), torch.tensor(tokenizer.encode(opening + reply))
    logprobs = model.double()(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[start - 1 :].sum().exp().item()


def test_scores_are_the_options_probabilities_with_a_longer_option_taken_out_of_its_prefix(llama):
    options, questions = ("7", "7#", "8", "no way"), ["Which card?", "Which card, and why?", "Is it ten?"]
    answers = ACCESS.teacher(llama).ask(Choose(asking(question), options) for question in questions)
    for question, answer in zip(questions, answers, strict=True):
        wanted = np.array([plain_probability(llama, question, option) for option in options])
        wanted[0] -= wanted[1]
        np.testing.assert_allclose(answer.scores, wanted / wanted.sum(), rtol=1e-4)
        assert answer.text == options[wanted.argmax()]


def test_a_sample_depends_on_its_request_and_not_on_its_batch(llama, tmp_path):
    requests = [Write(asking(text), 6, 1.0, seed) for text in ("Why?", "Why the 4, though?") for seed in (0, 1)]
    together = ACCESS.teacher(llama).ask(requests)
    alone = Access(precision="fp32", cache_dir=tmp_path / "other").teacher(llama)
    assert [alone.ask([request])[0] for request in requests] == together
    assert len(set(together)) == 4


def test_cached_answers_need_no_model_and_belong_to_one_set_of_weights(llama, monkeypatch):
    request = Write(asking("Why?"), 6)
    first = ACCESS.teacher(llama).ask([request])
    assert ACCESS.teacher(tiny.save("other", tiny.model(seed=1))).ask([request]) != first
    monkeypatch.setattr("frictive.models.loading.load", lambda *_, **__: pytest.fail("it was loaded"))
    assert ACCESS.teacher(llama).ask([request]) == first


def test_a_prompt_that_does_not_fit_is_a_fault_and_is_not_shortened(llama):
    answers = ACCESS.teacher(llama).ask([Write(asking("x " * 3000), 4), Choose(asking("Well?"), ("A", "B"))])
    assert [answer.fault for answer in answers] == ["prompt too long", ""]


@pytest.mark.parametrize(
    ("text", "stop", "answer"),
    [
        ('What is behind the "7" card?" she asks', END_OF_QUOTE, Answer('What is behind the "7" card?')),
        ('Try the 7"\nThen', END_OF_QUOTE, Answer("Try the 7")),
        ("Here it is:\n1. Flour", "\n", Answer("Here it is:", fault="cut off")),
        ("<think>a\nb</think>\nGo.\nMore", "\n", Answer("Go.")),
    ],
)
def test_an_answer_stops_only_where_it_is_whole(text, stop, answer):
    assert written(text, stop, ended=False) == answer
