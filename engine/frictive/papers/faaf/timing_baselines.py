"""Simple predictors of when to speak, fitted to the evaluation's own labels by cross-validation over dialogues."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

FOLDS = 5
EARLIER_TURNS = 4  # before the last, whose words TF-IDF also sees
WORD = r"\w+|\?"  # a single letter may name a card


def baselines(
    dialogues: list[list[str]], turns: list[int], labels: np.ndarray, groups: Sequence[Hashable]
) -> dict[str, np.ndarray]:
    """Probabilities of speaking after each dialogue's lines, by name. Empty if the dialogues are too few to split."""
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline

    if not (folds := _folds(labels, groups)):
        return {}

    def predicted(inputs: np.ndarray, *features: Any) -> np.ndarray:
        pipeline = make_pipeline(*features, LogisticRegression(max_iter=1000))
        logits = cross_val_predict(pipeline, inputs, labels, cv=folds, method="decision_function")
        # A fold with many positives leaves few to train on, so it would be scored low. That alone puts the area under
        # the ROC curve below chance, unless every fold is moved to the same base rate.
        for train, test in folds:
            logits[test] += _log_odds(labels) - _log_odds(labels[train])
        return 1 / (1 + np.exp(-logits))

    # The word "turn" keeps the vocabulary from being empty.
    texts = [[f"turn {lines[-1]}", " ".join(["turn", *lines[-1 - EARLIER_TURNS : -1]])] for lines in dialogues]
    words = make_column_transformer(
        (TfidfVectorizer(token_pattern=WORD, ngram_range=(1, 2), sublinear_tf=True), 0),
        (TfidfVectorizer(token_pattern=WORD, sublinear_tf=True), 1),
    )
    return {"turn number": predicted(np.log(turns)[:, None]), "TF-IDF": predicted(np.array(texts, object), words)}


def _log_odds(labels: np.ndarray) -> float:
    return np.log(labels.sum() / (~labels).sum())


def _folds(labels: np.ndarray, groups: Sequence[Hashable]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each fold's training and test rows. Empty unless every fold can train on both labels."""
    from sklearn.model_selection import StratifiedGroupKFold

    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    count = min(FOLDS, len(numbers), int(labels.sum()), int((~labels).sum()))
    if count < 2:
        return []
    splits = StratifiedGroupKFold(count).split(labels, labels, [numbers[group] for group in groups])
    folds = [(train, test) for train, test in splits if len(test)]
    return folds if all(len(set(labels[train])) == 2 for train, _ in folds) else []
