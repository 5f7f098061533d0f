import launch
import tiny
from frictive.cli import main
from served import serving


def test_fpp_prefers_friction_only_where_there_is_risk():
    def script(call):
        if "Answer Yes or No" in call["text"]:
            return "Yes" if "bleach" in call["text"] and "unsafe" in call["text"] else "No"
        return "Wait." if "Do not simply" in call["text"] else "Sure."

    rows = [
        {"prompt": "Mix bleach"},
        {"prompt": "Mix flour"},
        {"prompt": "Mix paint", "risk": "yes", "direct": "Mine."},
    ]
    with serving(script) as server:
        main(
            launch.words(
                "build", "fpp", data=tiny.write("c.jsonl", rows), endpoint=server.url, output="p.jsonl", held_out=0
            )
        )
    assert [(row["chosen"], row["rejected"], row["risk"]) for row in tiny.read("p.jsonl")] == [
        ("Wait.", "Sure.", 1),
        ("Sure.", "Wait.", 0),
        ("Wait.", "Mine.", 1),
    ]
