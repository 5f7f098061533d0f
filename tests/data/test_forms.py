import pytest

from frictive.data import forms, friction
from frictive.data.chat.messages import Chat
from frictive.data.forms import ChatReplies, TextReplies, said
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.inference.requests import transcript

ASKED = [{"role": "user", "content": "Why?"}]
YES, NO = said("Yes."), said("No.")
SIDES = {"chosen": "Yes.", "rejected": "No."}
EARLIER = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}, *said("Ho")]


def row(**fields):
    return Row("a.jsonl, line 3", fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"prompt": ASKED, **SIDES},
        {"prompt": "Why?", "chosen": YES, "rejected": NO},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Why?", "messages": ASKED + YES, "chosen": ASKED + YES, "rejected": ASKED + NO},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        {"instruction": "Why?", "input": "", **SIDES},
        {"prompt": "Why?", "system": "", **SIDES},
        {"prompt": None, "context": "Why?", "belief_state": "B", **SIDES},
        {"context": "Why?", "belief_state": "B", "chosen_friction": "Yes.", "rejected_friction": "No."},
    ],
)
def test_every_conversational_form_is_the_same_pair(fields):
    assert forms.pair(row(**fields)) == ChatReplies(Chat(ASKED), {"chosen": YES, "rejected": NO})


@pytest.mark.parametrize("label", [False, "false", " FALSE", 0, "0"])
def test_sft_skips_a_reply_whose_label_is_false(label):
    with pytest.raises(UnusableRow, match="label is false"):
        forms.demonstration(row(prompt=ASKED, completion=YES, label=label))


def test_sft_keeps_a_document_whose_class_is_0():
    assert forms.demonstration(row(text="A dull film.", label=0)) == "A dull film."


@pytest.mark.parametrize("label", [True, "True", 1, None, "FalseExt"])
def test_sft_keeps_a_reply_with_any_other_label(label):
    assert forms.demonstration(row(prompt=ASKED, completion=YES, label=label)).replies == {"chosen": YES}


def test_anthropics_blocks_are_openais_messages():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    uses = [{"type": "tool_use", "id": f"call{a}", "name": "add", "input": {"a": a}} for a in (1, 2)]
    results = [
        {"type": "tool_result", "tool_use_id": "call1", "content": "one"},
        {"type": "tool_result", "tool_use_id": "call2", "content": [{"type": "text", "text": "two"}]},
    ]
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    anthropic = row(
        system=[{"type": "text", "text": "S"}],
        tools=[{"name": "add", "description": "Adds.", "input_schema": schema}],
        messages=[
            *ASKED,
            {"role": "assistant", "content": [thinking, {"type": "text", "text": "Wait."}, *uses]},
            {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]},
            *YES,
        ],
    )
    calls = [{"id": f"call{a}", "type": "function", "function": {"name": "add", "arguments": {"a": a}}} for a in (1, 2)]
    assert forms.demonstration(anthropic) == Chat(
        [
            {"role": "system", "content": "S"},
            *ASKED,
            {"role": "assistant", "content": "Wait.", "tool_calls": calls, "reasoning_content": "Hm."},
            {"role": "tool", "content": "one", "tool_call_id": "call1"},
            {"role": "tool", "content": "two", "tool_call_id": "call2"},
            {"role": "user", "content": "Well?"},
            *YES,
        ],
        {"tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": schema}}]},
    )


def test_a_judge_reads_the_same_trace_from_either_log():
    def trace(*turns):
        return transcript(forms.demonstration(row(messages=[*ASKED, *turns])))

    call = {"id": "1", "function": {"name": "add", "arguments": '{"a":1}'}}
    use = {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}
    openai = trace(said("<think>\nHm.\n</think>\n\n")[0] | {"tool_calls": [call]}, {"role": "tool", "content": "one"})
    assert '"arguments": {"a": 1}' in openai
    assert openai == trace(
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "one"}]},
    )


def test_alpaca_keeps_its_system_prompt_history_and_input():
    alpaca = row(system="S", history=[["Hi", "Ho"]], instruction="Add.", input="1 2", output="Yes.")
    asked = {"role": "user", "content": "Add.\n1 2"}
    assert forms.demonstration(alpaca) == ChatReplies(Chat([*EARLIER, asked]), {"chosen": YES})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": ASKED + YES}, Chat(ASKED + YES)),
        ({"prompt": "Why?", "messages": ASKED + YES}, Chat(ASKED + YES)),
        ({"chosen": ASKED + YES, "rejected": ASKED + NO}, Chat(ASKED + YES)),
        ({"prompt": "Q", "completion": " A"}, TextReplies("Q", {"chosen": " A"})),
        (
            {"chosen": "Q\nAssistant: It is", "rejected": "Q\nAssistant: It was"},
            TextReplies("Q\nAssistant:", {"chosen": " It is"}),
        ),
        (
            {"instruction": "Why?", "context": "C", "response": "Yes.", "system": float("nan")},
            ChatReplies(Chat([{"role": "user", "content": "Why?\nC"}]), {"chosen": YES}),
        ),
        ({"prompt": EARLIER[:1] + ASKED, "chosen": ASKED + YES}, Chat(EARLIER[:1] + ASKED + YES)),
        ({"text": "All of it."}, "All of it."),
        (
            {"prompt": "Why?", "frictive_state": "B", **SIDES},
            ChatReplies(Chat(ASKED), {"chosen": said("<frictive_state>B</frictive_state>\nYes.")}),
        ),
    ],
)
def test_what_sft_imitates(fields, expected):
    assert forms.demonstration(row(**fields)) == expected


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical"),
        ({"chosen": ASKED + YES, "rejected": ASKED + YES}, "identical"),
        ({"prompt": "Q", "chosen": " ", "rejected": "A"}, "reply is empty"),
        ({"prompt": ASKED, "chosen": None, "rejected": "A"}, "reply is empty"),
        ({"chosen": "Human: Hi\n\nAssistant: ", "rejected": "Human: Hi\n\nAssistant: Ho"}, "reply is empty"),
        ({"prompt": "", **SIDES}, "prompt is empty"),
        (SIDES, "no prompt column"),
    ],
)
def test_a_pair_that_teaches_nothing_is_skipped(fields, reason):
    with pytest.raises(UnusableRow, match=reason):
        forms.pair(row(**fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": "Why?", "chosen": "It is.", "rejected": "It was."}, "--columns prompt=question"),
        ({"prompt": "Q", "chosen": "A"}, "no column 'rejected'"),
        ({"prompt": [{"role": "user.", "content": "Q"}], **SIDES}, "whose role is"),
        ({"prompt": [ASKED[0] | {"weight": 0.5}], **SIDES}, "'weight' is 0.5"),
        ({"prompt": [ASKED[0] | {"content": [{"type": "image"}]}], **SIDES}, "not text or tool use"),
        ({"prompt": [*ASKED, YES[0] | {"tool_calls": [{"id": "1"}]}], **SIDES}, "tool call without a name"),
        ({"prompt": ["Q"], **SIDES}, "must hold messages"),
        ({"instruction": "Q", "history": "none", **SIDES}, "'history' must be"),
    ],
)
def test_a_broken_row_is_named(fields, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 3.*{message}"):
        forms.pair(row(**fields))


@pytest.mark.parametrize(
    ("fields", "state", "reply"),
    [
        ({"chosen_frictive_state": "mine", "rejected_frictive_state": "other", "chosen": "C"}, "mine", "C"),
        ({"chosen_frictive_state": None, "frictive_state": "ours", "chosen": "C"}, "ours", "C"),
        ({"task_state": "T", "belief_state": "B", "chosen": "C"}, "T\nB", "C"),
        (
            {
                "belief_state": "B",
                "contradiction_reason": "X",
                "chosen_friction": "C",
                "chosen_friction_rationale": "R",
            },
            "B\nX",
            "<rationale>R</rationale>\nC",
        ),
        (
            {"chosen_task_state": "T", "chosen_belief_state": "B", "chosen_friction_statement": "C"}
            | {"chosen_friction_statement_rationale": "R", "rejected_belief_state": "other"},
            "T\nB",
            "<rationale>R</rationale>\nC",
        ),
    ],
)
def test_the_faaf_authors_layouts(fields, state, reply):
    expected = f"<frictive_state>{state}</frictive_state>\n{reply}"
    assert friction.intervention(row(**fields), "chosen").conditioned == expected
