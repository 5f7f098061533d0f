"""What a saved model records about its training as a friction agent, so that it is prompted the same way later."""

from pathlib import Path

from pydantic import BaseModel

FILE_NAME = "friction_agent.json"


class AgentProfile(BaseModel, frozen=True):
    decides: bool = False
    """Its replies start with a decision. A model that was trained without silent rows always speaks."""
    system_prompts: tuple[str, ...] = ()
    """Those of its training rows, the most common first. An empty one stands for rows that had none."""

    @classmethod
    def read(cls, folder: Path) -> "AgentProfile":
        path = folder / FILE_NAME
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.model_dump_json(indent=2), encoding="utf-8")
