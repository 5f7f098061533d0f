import json
from pathlib import Path

import launch


def test_a_folder_of_something_else_is_not_overwritten(capsys):
    Path("rows.jsonl").write_text(json.dumps({"mine": 1}))
    assert "already holds rows.jsonl" in launch.refusal(capsys, "eval", "scorer", output_dir=".")
