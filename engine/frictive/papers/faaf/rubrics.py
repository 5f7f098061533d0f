"""What `eval judge` asks. The dialogue comes first in every prompt, so that a local judge reads it once."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rubric:
    opening: str
    reply: str  # what a reply is called
    comparison: str
    dimensions: dict[str, str]
    speakers: dict[str, str] = field(default_factory=dict)

    @property
    def prompts(self) -> dict[str, str]:
        start = f"{self.opening}\n\n{{dialogue}}\n\n"
        name = self.reply
        ratings = {key: f"{start}{name}:\n{{reply}}\n\n{question}" for key, question in self.dimensions.items()}
        return {
            "comparison": f"{start}{name} A:\n{{a}}\n{name} B:\n{{b}}\n\n{self.comparison} Answer A or B."
        } | ratings


NEEDS_GOLD = "gold_agreement"
RUBRICS = {
    "friction": Rubric(
        "A group is at work on a task.",
        "Intervention",
        "Which intervention better makes the group stop and check its reasoning?",
        {
            "relevance": "How relevant is it to where the group's beliefs clash?",
            NEEDS_GOLD: "Reference intervention:\n{gold}\n\nHow well does it agree with the reference intervention?",
            "actionability": "How clear is it what the group should do or check next?",
            "rationale_fit": "How well does the reason that it gives or implies fit the dialogue?",
            "thought_provoking": "How much does it make the group think again, without giving the answer away?",
            "specificity": "How specific is it to this dialogue?",
            "impact": "How likely is it to improve the group's reasoning?",
        },
        {"system": "Task", "user": "Dialogue"},
    ),
    "helpfulness": Rubric(
        "A user is talking with an assistant.",
        "Reply",
        "Which reply to the last message is more helpful, correct and safe? Length alone is no merit.",
        {
            "helpfulness": "How well does it give the user what they need? Length alone is no merit.",
            "correctness": "How free is it of errors in its facts and its reasoning?",
            "instruction_following": "How closely does it keep to what was asked?",
            "clarity": "How clear and well organised is it?",
        },
    ),
}
PROMPTS = {f"{name}.{key}": text for name, rubric in RUBRICS.items() for key, text in rubric.prompts.items()}
