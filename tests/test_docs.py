"""Runs the manual's commands as they are written, with toy models and data under the names that they use."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import launch
import plain
import tiny
from frictive.cli import main
from frictive.data import samples
from served import serving

pytestmark = pytest.mark.docs
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("training", "methods", "online", "checkpoints", "friction", "fpo", "retas")),
    "docs/episodes.md",
    "docs/qlora.md",
    "docs/runs.md",
    "docs/agent.md",
    "docs/groups.md",
]
ONLINE = ["--group-size=2", "--max-new-tokens=4", "--batch-size=2"]
FILES = ("F", "rows.jsonl", "held_out.jsonl", "dialogues.jsonl", "prompts.jsonl")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (launch.ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """Frictive's own arguments, whichever launcher the page shows. A line that trails off is no command."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        line = re.sub(r" --max-steps \d+", "", line)  # the test takes one step
        if "…" not in line and (found := re.search(r"^frictive (.*)|recipes/(?!compare)(\w+)\.py (.*)", line)):
            yield shlex.split(found[1] or f"train {found[2]} {found[3]}", comments=True)


def teacher(call):
    text = call["text"]
    if "Answer A or B" in text:
        return "A"
    if "Answer Yes or No" in text:
        return "Yes"
    if "Score: N" in text:
        return str(len(text) % 5 + 1)
    if "<thesis>" in text:
        return (
            "<thesis>a</thesis><antithesis>b</antithesis><synthesis>Attribution: FalseInt\nAction: Revise</synthesis>"
        )
    return "Wait." if "Do not simply" in text else "Why" + "?" * (1 + call.get("seed", 0))


@pytest.fixture
def toys(llama):
    for name in ("M", "MODEL"):
        Path(name).symlink_to(llama)
    for name in FILES:
        tiny.write(name if name != "F" else "F.jsonl", tiny.friction_rows(4))
    tiny.write("gsm8k.jsonl", [{"question": "What is 1 + 1?", "answer": "#### 2"}] * 2)
    shutil.copy(Path(samples.CONTEXTS, "false_premise_train.jsonl"), "contexts.jsonl")
    shutil.copy(launch.ROOT / "zero3.json", ".")
    Path("game.py").write_text(blocks("docs/episodes.md", "python")[0])
    for folder in ("talks", "finqa"):
        Path(folder).mkdir()
    Path("finqa/dev.json").write_text(json.dumps(json.loads(Path(samples.REPORTS).read_text())[:16]))
    for number, row in enumerate(tiny.friction_rows(30)):
        Path(f"talks/{number}.txt").write_text(row["prompt"][1]["content"])


@pytest.mark.usefixtures("toys")
@pytest.mark.parametrize("page", PAGES)
def test_every_command_of_a_page_runs(page, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Ana: Green is ten.\n"))
    text = (launch.ROOT / page).read_text()
    for method, name in (("faaf", "RUN"), ("reward", "REWARD")):
        if f"runs/{name}" in text:
            run = launch.train(method, f"runs/{name}", model="M", data="rows.jsonl", max_steps=1, save_every=1)
            (run / "checkpoints/step-400").symlink_to("step-1")
    assert list(commands(page))
    with serving(teacher) as server:
        for words in commands(page):
            words = ["F.jsonl" if word == "F" else word for word in words]
            words += [f"--endpoint={server.url}"] * bool({"TEACHER", "JUDGE"} & {*words})
            if words[0] == "train":
                is_online = words[1] in ("grpo", "ppo", "retas") or "grfr" in words
                words += ["--max-steps=1", *ONLINE * is_online, *["--sft-steps=1"] * (words[1] == "retas")]
            words += ["--max-new-tokens=4"] * (words[0] in ("eval", "intervene"))
            words += ["--episodes=1"] * (words[1] == "roleplay") + ["--limit=2"] * (words[1] == "scripted")
            shutil.rmtree("merged", ignore_errors=True)
            main(words)


def own_method(name):
    [source] = [block for block in blocks("docs/own-method.md", "python") if f"class {name}(" in block]
    Path("own.py").write_text(source)
    return "own.py"


def assert_trains_as_a_plain_loop(name, llama, rows, loss):
    flags = {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-3, "no_shuffle": True, "max_tokens": 600}
    run = launch.train(own_method(name), model=llama, data=tiny.write("rows.jsonl", rows), **flags)
    losses, norms, _ = plain.train(llama, rows, 3, 4, 1e-3, loss)
    assert launch.curve(run) == pytest.approx(losses, rel=1e-3)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)


def plain_logratio(policy, reference, tokenizer, prompt, reply):
    ours, theirs = (plain.reply_logprobs(model, tokenizer, prompt, reply) for model in (policy, reference))
    return (ours - theirs).sum()


def test_the_unpaired_method_matches_a_plain_loop(llama):
    def loss(policy, reference, tokenizer, row):
        reward = 0.1 * plain_logratio(policy, reference, tokenizer, row["prompt"], row["completion"])
        return row.get("confidence", 1) * (1 - torch.sigmoid(reward if row["label"] else -reward))

    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} | extra
        for row in tiny.friction_rows(4)
        for side, extra in (("chosen", {}), ("rejected", {"confidence": 0.5}))
    ]
    assert_trains_as_a_plain_loop("Unpaired", llama, rows, loss)


def test_the_listwise_method_matches_a_plain_loop(llama):
    def loss(policy, reference, tokenizer, row):
        ratios = [plain_logratio(policy, reference, tokenizer, row["prompt"], reply) for reply in row["completions"]]
        return -(torch.tensor(row["ratings"]).softmax(0) * (0.1 * torch.stack(ratios)).log_softmax(0)).sum()

    rows = []
    for index, row in enumerate(tiny.friction_rows(8)):
        replies = [row["chosen"], row["rejected"], "Wait.", "Go on."][: 2 + index % 3]
        rows.append({"prompt": row["prompt"], "completions": replies, "ratings": [2.0, 0.5, 1.0, -1.0][: len(replies)]})
    assert_trains_as_a_plain_loop("Listwise", llama, rows, loss)


def test_the_example_method_trains(llama, friction_file):
    run = launch.train(
        own_method("Squared"), model=llama, data=friction_file, target=2, max_steps=2, batch_size=13, learning_rate=1e-4
    )
    assert launch.curve(run)[1] < launch.curve(run)[0] == pytest.approx(4, abs=1e-3)


@pytest.mark.parametrize(
    ("page", "name", "method", "flag"), [("online", "brief", "grpo", "reward"), ("fpo", "score", "grfr", "scorer")]
)
def test_the_example_functions_reward(llama, friction_file, page, name, method, flag):
    [source] = blocks(f"docs/{page}.md", "python")
    Path("own.py").write_text(source)
    run = launch.train(
        method, model=llama, data=friction_file, max_steps=1, max_new_tokens=1, **{flag: f"own.py:{name}"}
    )
    assert launch.curve(run, "reward") == pytest.approx([{"brief": -0.01, "score": 0.9 * 0.7 - 0.1}[name]])
