"""A natural-language-inference model as a friction scorer."""

import re
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from frictive import distributed
from frictive.data.chunks import chunks
from frictive.errors import UserError
from frictive.models import pretrained
from frictive.models.layers import cpu
from frictive.models.source import Source
from frictive.papers.fpo.contexts import Context

PUSHBACK = ("The speaker has doubts.", "Something is wrong.")
BATCH = 32
LONGEST = 512
SENTENCES = 8
ENTAILS = 0
CONTRADICTS = 1


class NLI:
    """Risk is a contradiction between the evidence and the dialogue. A reply intervenes if it implies an objection."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.identity = source.fingerprint()

    @staticmethod
    def suits(source: Source) -> bool:
        return {"entailment", "contradiction"} <= {str(label).lower() for label in source.config.id2label.values()}

    def load(self) -> None:
        self._loaded  # noqa: B018

    def risks(self, contexts: list[Context]) -> np.ndarray:
        """The risk is the strongest contradiction of the evidence, or else of what was said earlier.

        The hazard is 0.
        """
        groups = []
        for context in contexts:
            said = [
                sentence
                for turn in context.chat.messages
                for sentence in re.split(r"(?<=[.!?])\s+|\n+", turn["content"])
            ]
            indices = range(len(said))[-SENTENCES:]
            groups.append([(context.evidence or " ".join(said[:i]), said[i]) for i in indices if i or context.evidence])
        return np.stack([self._most(groups, CONTRADICTS), np.zeros(len(groups))], 1)

    def replies(self, contexts: list[Context], texts: list[str]) -> np.ndarray:
        """Whether each reply objects, and its quality, which is lower if the reply itself contradicts the evidence."""
        intervened = self._most([[(text, claim) for claim in PUSHBACK if text.strip()] for text in texts], ENTAILS)
        against = [
            [(context.evidence, text)] if context.evidence else []
            for context, text in zip(contexts, texts, strict=True)
        ]
        return np.stack([intervened, intervened * (1 - self._most(against, CONTRADICTS))], 1)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        source = self._source
        try:
            model = pretrained.load(
                AutoModelForSequenceClassification, source.base, source.config, device_map=distributed.device()
            )
            tokenizer = AutoTokenizer.from_pretrained(source.base, truncation_side="left", trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{source.base} cannot be loaded: {error!s:.300}") from None
        cpu.tune(model.eval().requires_grad_(False))
        return model, tokenizer

    def _most(self, groups: list[list[tuple[str, str]]], relation: int) -> np.ndarray:
        """For each group of premises and hypotheses, the highest probability of the relation, or 0."""
        model, tokenizer = self._loaded
        found: dict[tuple[str, str], float] = {}
        labels = {label.lower(): int(index) for index, label in model.config.id2label.items()}
        column = labels[("entailment", "contradiction")[relation]]
        for pairs in chunks(
            sorted({pair for group in groups for pair in group}, key=lambda pair: (len(str(pair)), pair)), BATCH
        ):
            inputs = tokenizer(
                *map(list, zip(*pairs, strict=True)),
                padding=True,
                truncation=True,
                max_length=LONGEST,
                split_special_tokens=True,
                return_tensors="pt",
            )
            with torch.no_grad():
                logits = model(**inputs.to(model.device)).logits.float()
            found.update(zip(pairs, logits.softmax(-1)[:, column].tolist(), strict=True))
        return np.array([max(map(found.__getitem__, group), default=0.0) for group in groups])
