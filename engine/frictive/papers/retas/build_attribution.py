"""`frictive build attribution`"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.inference.building import Build, Built
from frictive.inference.requests import Answer, usable
from frictive.options import Fraction, PositiveInt, Sources, each_source
from frictive.papers.retas.cases import Case
from frictive.papers.retas.tasks import finqa
from frictive.papers.retas.tasks.retrieval import TOP_K, retrieve


@dataclass(frozen=True, kw_only=True)
class BuildAttribution(Build):
    """Retrieves evidence for each question, has --model answer it, and labels the case: FalseExt if evidence was
    missing, FalseInt if the answer was wrong despite the evidence, and otherwise True."""

    task: Literal["finqa", "spider"]
    """The data set: FinQA (questions on financial reports) or Spider (text to SQL)."""
    data: Sources
    """The data set's own JSON files, or the folder that holds its dev.json. Spider also needs tables.json and database/
    there."""
    top_k: PositiveInt | None = None
    """How many pieces of evidence to retrieve. By default, 3 for FinQA and 8 for Spider."""
    gold_evidence: bool = False
    """Use the data set's annotated evidence instead of retrieving any."""
    gold_answers: bool = False
    """Use the data set's answers instead of asking a model. Together with --gold-evidence, this checks the data: every
    label should be True."""
    held_out: Fraction = 0.0
    """The fraction of FinQA's reports, or of Spider's gold queries, to set aside for evaluation."""

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        cases = [replace(case, top_k=self.top_k or TOP_K[self.task]) for case in self._cases()]
        cases = [replace(case, evidence_ids=case.gold_ids) if self.gold_evidence else retrieve(case) for case in cases]
        author = "gold"
        answers = [Answer(case.gold_answer) for case in cases]
        if not self.gold_answers:
            teacher = access.teacher(self.model)
            author = teacher.name
            answers = teacher.ask((case.request() for case in cases), "answers")
        for case, answer in zip(cases, answers, strict=True):
            # What a model wrote before it ran out of tokens is its answer, and most likely a wrong one.
            if answer.text or usable([answer], "unusable answer", tally):
                row = replace(case, answer=answer.text).as_row() | {"answered_by": author}
                tally[row["label"]] += 1
                if answer.fault:
                    tally["of the answers were cut off, and stand as they are"] += 1
                yield row, case.group

    def _cases(self) -> list[Case]:
        paths = [path / "dev.json" if path.is_dir() else path for path in map(Path, each_source(self.data))]
        if missing := [path for path in paths if not path.is_file()]:
            raise UserError(f"{missing[0]}: no such file.")
        return list(islice(chain.from_iterable(map(self._cases_in, paths)), self.limit))

    def _cases_in(self, path: Path) -> list[Case]:
        if self.task == "finqa":
            return self.read(str(path), finqa.COLUMNS, finqa.case)
        from frictive.papers.retas.tasks import spider

        return self.read(str(path), spider.COLUMNS, spider.Spider(path.parent).case)
