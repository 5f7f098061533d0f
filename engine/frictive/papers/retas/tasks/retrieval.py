"""BM25 over a case's pool of evidence."""

import re
from dataclasses import replace

from frictive.papers.retas.cases import Case

TOP_K = {"finqa": 3, "spider": 8}


def retrieve(case: Case, hint: str = "") -> Case:
    """Adds the `top_k` best items that the case does not have yet. A retrieved column also adds its table."""
    import bm25s

    index = bm25s.BM25()
    index.index([_words(text) or [""] for text in case.pool.values()], show_progress=False)
    scores = index.get_scores(_words(f"{case.question} {hint}") or [""])
    names = list(case.pool)
    found = [names[i] for i in (-scores).argsort(kind="stable") if names[i] not in case.evidence_ids][: case.top_k]
    kept = {*case.evidence_ids, *found, *(name.partition(".")[0] for name in found)}
    return replace(case, evidence_ids=[name for name in names if name in kept])


def _words(text: str) -> list[str]:
    """The words to search by. Names such as SongName and song_name are split, and plurals become singular."""
    from bm25s.stopwords import STOPWORDS_EN

    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return [re.sub(r"ies$", "y", word).removesuffix("s") for word in words if word not in STOPWORDS_EN and word != "s"]
