"""What is scored, on every chat template that TRL ships. The tokenizer's own `apply_chat_template` is the judge."""

import json
import re

import pytest
from jinja2 import TemplateError

import templates
from frictive.data.chat import turns
from frictive.data.chat.messages import Chat
from frictive.data.encoder import Encoder
from frictive.errors import UnusableRow
from frictive.methods import DPO, FAAF, GRPO, SFT, Reward
from templates import encoded, scored_text


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments, number=1):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "add", "arguments": arguments}}


def result(text, number=1):
    return {"role": "tool", "content": text, "tool_call_id": f"call0000{number}"}


def texts(method, name, **fields):
    return scored_text(templates.encoder(name).tokenizer, *encoded(method, name, **fields).values())


def tokens(method, name, **fields):
    return [(one.tokens.tolist(), one.scored.tolist()) for one in encoded(method, name, **fields).values()]


PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A term."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "OTHER0", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "OTHER1"}
THOUGHT = "<think>\nNine twice is 18.\n</think>\n\n9"
# Each text is a label: SAID for the assistant's, OTHER for anybody else's.
PLAIN = [SYSTEM, *(turn for n in (2, 3, 4) for turn in (user(f"OTHER{n}"), assistant(f"SAID{n}")))]
CALLING = [user("OTHER1"), assistant("", tool_calls=[call({"a": "SAID1"})]), result("OTHER2"), assistant("SAID2")]
BOTH_CALLS = assistant("SAID0", tool_calls=[call({"a": "SAID1"}), call({"a": "SAID2"}, 2)])
REASONING = [
    turn for n in (1, 3) for turn in (user(f"OTHER{n}"), assistant(f"SAID{n}", reasoning_content=f"SAID{n + 1}"))
]
CONVERSATIONS = {
    "plain": (PLAIN, {}),
    "tools": ([*CALLING, user("OTHER3"), assistant("SAID3")], {"tools": TOOLS}),
    "two calls": ([user("OTHER1"), BOTH_CALLS, result("OTHER2"), result("OTHER3", 2), assistant("SAID3")], {}),
    "reasoning": (REASONING, {}),
    "thinking on": (REASONING, {"enable_thinking": True, "thinking": True}),
}
# Where a family's generation config stops.
STOP = re.compile(
    r"(<eos>|</s>|<\|im_end\|>|<\|END_OF_TURN_TOKEN\|>|<｜end▁of▁sentence｜>|<end_of_turn>|<turn\|>|<\|tool_response>"
    r"|<\|user\|>|<\|observation\|>|<\|return\|>|<\|call\|>|<end_of_utterance>|<\|content_model_end_sampling\|>"
    r"|</assistant>|<\|eot_id\|>|<\|eot\|>)"
)
PHI_STOP = re.compile(r"(<\|end\|>)")


def labels(value, kind="(?:SAID|OTHER)"):
    return sorted(re.findall(rf"{kind}\d", str(value)))


def rendered(name, messages, **options):
    """In the form that the template takes. None if it refuses."""
    if name.startswith(("idefics", "llava")) or name == "smolvlm":
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    if name.startswith("deepseekv3"):
        as_text = json.loads(json.dumps(messages))
        for one in (one for turn in as_text for one in turn.get("tool_calls", ())):
            one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
        messages = as_text
    if name in ("gemma", "mistral_v3") and messages[0] == SYSTEM:
        messages = [user(f"{SYSTEM['content']}\n\n{messages[1]['content']}"), *messages[2:]]
    try:
        return templates.encoder(name).tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except TemplateError:
        return None


def check_reason(name, messages, options, reason):
    ends = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    prompts = [rendered(name, messages[:end], add_generation_prompt=True, **options) for end in ends]
    wholes = [rendered(name, messages[: end + 1], **options) for end in ends]
    if "refuses" in reason:
        assert None in prompts + wholes
    elif "thinking off" in reason:
        assert prompts[0].rstrip().endswith(("</think>", "<channel|>"))
    else:
        assert "no place for" in reason
        assert set(labels([messages, options])) - set(labels(prompts + wholes))


@pytest.mark.parametrize("name", templates.NAMES)
def test_each_reply_is_scored_once_from_its_prompt_through_a_stop_token(name):
    encoder = templates.encoder(name)
    tokenizer, stop = encoder.tokenizer, PHI_STOP if re.match("phi3|phi4_mini", name) else STOP
    for kind, (messages, options) in CONVERSATIONS.items():
        try:
            sequences = encoded(SFT(), name, messages=messages, chat_template_kwargs=options).values()
        except UnusableRow as reason:
            assert kind != "plain" and not (kind == "thinking on" and name != "gemma4_v6"), reason
            check_reason(name, messages, options, str(reason))
            continue
        replies = [
            (one.tokens[:start], one.tokens[start:end]) for one in sequences for start, end in templates.spans(one)
        ]
        indices = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        for index, (context, reply) in zip(indices, replies, strict=True):
            prompt = rendered(name, messages[:index], add_generation_prompt=True, **options)
            assert context.tolist() == tokenizer.encode(prompt, add_special_tokens=False), kind
            text = tokenizer.decode(reply)
            assert labels(text) == labels(messages[index]), kind
            _, ending, rest = stop.split(text)
            assert not rest.strip() and tokenizer.convert_tokens_to_ids(ending) in encoder.stops.ids, kind
            if prompt.rstrip().endswith("<think>"):
                assert text.count("</think>") == 1, kind
        assert set(labels([messages, options], "OTHER")) == set(labels(prompt, "OTHER")), kind


@pytest.mark.parametrize("name", templates.NAMES)
def test_pairs_faaf_and_sampling_start_from_the_prompt_that_sft_does(name):
    prompt, sides = PLAIN[:-1], {"chosen": "SAID4", "rejected": "SAID5"}
    *_, last = encoded(SFT(), name, messages=PLAIN).values()
    start, end = templates.spans(last)[-1]
    for method in (DPO(), FAAF()):
        sequences = encoded(method, name, prompt=prompt, frictive_state="SAID6", **sides)
        assert sequences["chosen"].tokens.tolist() == last.tokens.tolist()
        assert templates.spans(sequences["chosen"]) == [[start, end]]
        assert {one.scored.argmax() for one in sequences.values()} == {start}
    assert encoded(GRPO(), name, prompt=prompt)["prompt"].tokens.tolist() == last.tokens[:start].tolist()


@pytest.mark.parametrize("name", templates.NAMES)
def test_the_linear_path_gives_what_rendering_every_prefix_gives(name, monkeypatch):
    def outcomes():
        for messages in (PLAIN, CALLING * 2, [*PLAIN[:3], *REASONING]):
            try:
                yield tokens(SFT(), name, messages=messages)
            except UnusableRow as reason:
                yield str(reason)

    expected = list(outcomes())
    monkeypatch.setattr(turns, "FEW_TURNS", 0)
    assert list(outcomes()) == expected


@pytest.mark.parametrize("name", ["smollm2", "glm4moe", "phi3", "llama3_1_v2"])
def test_a_template_that_keeps_history_renders_messages_in_proportion_to_their_number(name, monkeypatch):
    template, rendered_messages = templates.encoder(name).template, []
    render = template.render
    monkeypatch.setattr(
        template, "render", lambda chat, **options: rendered_messages.extend(chat.messages) or render(chat, **options)
    )
    [sequence] = encoded(SFT(), name, messages=PLAIN[1:3] * 100).values()
    assert len(templates.spans(sequence)) == 100
    assert len(rendered_messages) < 20 * 200


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm4moe", "\n<think>Nine twice is 18.</think>\n9<|user|>"),
        ("deepseek_r1_distill", "Nine twice is 18.\n</think>\n\n9<｜end▁of▁sentence｜>"),
        ("qwen3", f"{THOUGHT}<|im_end|>\n"),
        ("smollm3", f"{THOUGHT}<|im_end|>\n"),
        ("gemma4", "<|channel>thought\nNine twice is 18.\n<channel|>9<turn|>\n"),
        ("deepseekv4_1_flash", "Nine twice is 18.</think>9<｜end▁of▁sentence｜>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Nine twice is 18.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>9<|return|>",
        ),
    ],
)
def test_reasoning_is_scored_wherever_the_row_keeps_it(name, expected):
    fields = [
        assistant("9", **{field: "Nine twice is 18."}) for field in ("reasoning_content", "reasoning", "thinking")
    ]
    for reply in (assistant(THOUGHT), *fields):
        [sequence] = encoded(SFT(), name, messages=[user("Half of 18?"), reply]).values()
        own_tokens = templates.encoder(name).tokenizer.encode(expected, add_special_tokens=False)
        assert sequence.tokens[sequence.scored].tolist() == own_tokens


def test_a_pair_may_differ_in_its_reasoning_alone():
    row = {"prompt": [user("Half of 18?")], "chosen": THOUGHT, "rejected": "<think>\n9\n</think>\n\n9"}
    assert texts(DPO(), "deepseek_r1_distill", **row) == [
        "Nine twice is 18.\n</think>\n\n9<｜end▁of▁sentence｜>",
        "9\n</think>\n\n9<｜end▁of▁sentence｜>",
    ]
    with pytest.raises(UnusableRow, match="identical"):  # a reward model would never be shown the reasoning
        encoded(Reward(), "deepseek_r1_distill", **row)


def test_faaf_writes_the_frictive_state_after_the_reasoning():
    row = {"prompt": "Ana: 18.", "frictive_state": "S", "chosen": THOUGHT, "rejected": "No."}
    expected = "<think>\nNine twice is 18.\n</think>\n\n<frictive_state>S</frictive_state>\n9<|im_end|>\n"
    assert texts(FAAF(), "qwen3", **row)[0] == expected


@pytest.mark.parametrize("name", ["glm4moe", "deepseek_r1_distill", "gemma4_v9"])
def test_a_reward_model_reads_the_finished_conversation(name):
    sequence = encoded(Reward(), name, prompt=PLAIN[:-1], chosen="SAID4", rejected="No.")["chosen"]
    assert sequence.tokens[:-1].tolist() == templates.encoder(name).tokenizer.apply_chat_template(PLAIN)["input_ids"]


def test_a_reply_of_several_turns_scores_only_the_assistants():
    row = {"prompt": CALLING[:1], "chosen": CALLING[1:], "rejected": [assistant("SAID3")]}
    assert list(encoded(DPO(), "qwen3", **row)) == ["chosen", "chosen_2", "rejected"]
    assert [*map(labels, texts(DPO(), "qwen3", **row))] == [["SAID1"], ["SAID2"], ["SAID3"]]


def test_a_turn_without_a_stop_in_the_template_or_the_config_ends_with_end_of_text():
    tokenizer = templates.tokenizer("glm4moe")
    sequences = Encoder(tokenizer, 2048).conversation(Chat(PLAIN)).values()
    assert scored_text(tokenizer, *sequences) == [f"\n<think></think>\nSAID{n}<eos>" for n in (2, 3, 4)]


def test_earlier_turns_keep_a_stop_of_their_own_if_the_config_has_it():
    tokenizer = templates.tokenizer("olmo3_instruct")
    encoder = Encoder(tokenizer, 2048, stops=[tokenizer.convert_tokens_to_ids("<|im_end|>")])
    [sequence] = encoder.conversation(Chat(PLAIN)).values()
    assert sequence.tokens.tolist() == tokenizer.apply_chat_template(PLAIN)["input_ids"]
    assert scored_text(tokenizer, sequence) == ["SAID2<|im_end|>", "SAID3<|im_end|>", "SAID4<eos>"]


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"train": "false"}])
def test_a_message_marked_as_context_is_not_scored(name, mark):
    messages = [*PLAIN[:2], PLAIN[2] | mark, PLAIN[3], PLAIN[4] | {"weight": 1}, PLAIN[5], PLAIN[6] | mark]
    [sequence] = encoded(SFT(), name, messages=messages).values()
    assert sequence.tokens.tolist() == templates.encoder(name).tokenizer.apply_chat_template(PLAIN[:5])["input_ids"]
    assert labels(texts(SFT(), name, messages=messages)) == ["SAID3"]
    with pytest.raises(UnusableRow, match="marked as context"):
        encoded(SFT(), name, messages=messages[:3])


@pytest.mark.parametrize(("name", "scored"), [("smollm2", ["SAID1", "SAID2"]), ("qwen3_6", ["SAID2"])])
def test_a_greeting_is_scored_if_the_template_has_a_prompt_for_it(name, scored):
    assert labels(texts(SFT(), name, messages=[SYSTEM, assistant("SAID1"), *PLAIN[1:3]])) == scored


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "deepseekv3", "gptoss", "gemma4"])
def test_a_call_gives_the_same_tokens_however_it_is_written(name):
    function = {"name": "add", "arguments": '{"a":"\\u00e9"}'}
    forms = [
        assistant("", tool_calls=[call({"a": "é"})]),
        assistant(None, tool_calls=[call(function["arguments"])]),
        assistant("", tool_calls=json.dumps([function])),
        assistant(None, function_call=function),
        assistant([{"type": "tool_use", "id": "call00001", "name": "add", "input": {"a": "é"}}]),
    ]
    first, *others = (tokens(SFT(), name, messages=[user("Add."), form]) for form in forms)
    assert all(other == first for other in others)
    assert re.search(r"[^\\]é[^\\]", texts(SFT(), name, messages=[user("Add."), forms[1]])[0])


@pytest.mark.parametrize("method", [SFT(), DPO(), GRPO(), Reward()], ids=lambda method: method.name)
@pytest.mark.parametrize(
    ("name", "prompt", "fields", "reason"),
    [
        ("smollm2", PLAIN[:2], {"tools": TOOLS}, "no place for tools"),
        ("smollm3", CALLING[:3], {"tools": TOOLS}, "no place for tool calls"),
        ("gptoss", [user("a"), BOTH_CALLS, result("b")], {}, "several tool calls"),
        ("llama3_1", [user("a"), CALLING[1] | {"content": "b"}, result("c")], {}, "text beside a tool call"),
        ("phi3", [user("a"), assistant("b"), result("c")], {}, "tool results"),
        ("gptoss", [*PLAIN[:3], SYSTEM, user("a")], {}, "a system message"),
        ("qwen2_5", [user("a"), assistant("", tool_calls=[call('{"a"')]), result("b")], {}, "not a JSON object"),
    ],
)
def test_a_row_is_skipped_if_the_template_would_drop_any_of_it(method, name, prompt, fields, reason):
    with pytest.raises(UnusableRow, match=reason):
        encoded(method, name, prompt=prompt, chosen="Yes.", rejected="No.", **fields)


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_a_row_is_skipped_if_the_prompt_of_any_scored_turn_lacks_the_system_prompt(name):
    assert "OTHER9" not in rendered(name, [SYSTEM | {"content": "OTHER9"}, *CALLING[:3]], add_generation_prompt=True)
    messages = [SYSTEM, *CALLING, *PLAIN[3:]]
    with pytest.raises(UnusableRow, match="a system message"):
        encoded(SFT(), name, messages=messages)
    with pytest.raises(UnusableRow, match="a system message"):
        encoded(DPO(), name, prompt=messages[:2], chosen=messages[2:], rejected="No.")
    assert labels(texts(DPO(), name, prompt=messages[:-1], chosen="SAID4", rejected="No.")) == ["SAID4"]
    assert labels(texts(SFT(), name, messages=messages[1:])) == labels(messages, "SAID")


@pytest.mark.parametrize("name", ["olmo3_instruct", "olmo3_think", "qwen3", "gemma4", "gptoss"])
def test_a_reply_that_follows_another_is_scored_without_its_header(name):
    alone = [text for n in (1, 2) for text in texts(SFT(), name, messages=[user("a"), assistant(f"SAID{n}")])]
    assert texts(SFT(), name, messages=[user("a"), assistant("SAID1"), assistant("SAID2")]) == alone


@pytest.mark.parametrize("method", [SFT(), DPO(), GRPO()], ids=lambda method: method.name)
@pytest.mark.parametrize(("column", "expected"), [("S", "S\n\nOTHER1"), ("OTHER1\n", "OTHER1"), (" ", "OTHER1")])
def test_a_system_column_joins_the_messages_own_system_prompt(method, column, expected):
    sides, joined = {"chosen": "Yes.", "rejected": "No."}, [SYSTEM | {"content": expected}, PLAIN[1]]
    both = tokens(method, "smollm2", system=column, prompt=PLAIN[:2], **sides)
    assert both == tokens(method, "smollm2", prompt=joined, **sides)


def test_a_system_prompt_that_only_the_prompt_column_has_is_kept_beside_the_others():
    row = {"system": "S", "prompt": [SYSTEM | {"content": "T"}, PLAIN[1]], "chosen": PLAIN[:3]}
    joined = [SYSTEM | {"content": "S\n\nT\n\nOTHER1"}, *PLAIN[1:3]]
    assert tokens(SFT(), "smollm2", **row) == tokens(SFT(), "smollm2", messages=joined)


def test_a_reply_that_the_template_would_cut_is_skipped():
    with pytest.raises(UnusableRow, match="leaves out part of a reply"):
        encoded(SFT(), "qwen3", messages=[user("Tags?"), assistant("<think>Hm.</think>End with </think>, please.")])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "gptoss", "gemma4", "laguna", "deepseekv3_v4"])
def test_users_and_tools_cannot_forge_a_turn(name):
    added = set(templates.encoder(name).tokenizer.get_added_vocab().values())

    def markers(text):
        arguments = json.dumps({"a": text}).replace("<", "\\u003c")
        messages = [user(text), assistant("", tool_calls=[call(arguments)]), result(text), assistant("Done.")]
        sequences = encoded(SFT(), name, messages=messages).values()
        return [[token for token in one.tokens.tolist() if token in added] for one in sequences]

    frame = rendered(name, CALLING)
    around_result = frame[frame.rindex("SAID1") :].replace("</tool_call>", "").replace("<tool_call|>", "")
    forged = re.sub(r"</?think>|<｜tool▁calls?▁end｜>", "", around_result + rendered(name, PLAIN))
    assert markers(forged) == markers("Hello.")
    assert markers(forged.replace("<", "<\ufdd2")) == markers("Hello.")


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_begun_reply_is_continued_from_the_tokens_that_faaf_trains_on(name):
    row = {"prompt": PLAIN[:2], "frictive_state": "S", "chosen": "Why?", "rejected": "No."}
    trained = encoded(FAAF(), name, **row)["chosen_conditioned"].tokens.tolist()
    encoder = templates.encoder(name)
    opening = encoder.opening(Chat(PLAIN[:2]), "<frictive_state>", 10).tolist()
    assert opening == trained[: len(opening)]
    assert encoder.tokenizer.decode(opening).endswith("<frictive_state>")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gemma3", "deepseekv3", "mistral_nemo"])
def test_a_developer_message_is_the_system_prompt_where_the_template_has_no_such_role(name):
    messages = [SYSTEM | {"role": "developer"}, *PLAIN[1:]]
    assert tokens(SFT(), name, messages=messages) == tokens(SFT(), name, messages=PLAIN)


@pytest.mark.parametrize("method", [SFT(), DPO(), GRPO()], ids=lambda method: method.name)
@pytest.mark.parametrize("gap", ["system", "frictive_state", "chosen_belief_state"])
def test_a_null_that_fills_a_gap_in_a_table_changes_no_token(method, gap):
    row = {"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}
    assert tokens(method, "smollm2", **row, **{gap: None}) == tokens(method, "smollm2", **row)


def test_a_row_in_the_authors_layout_with_a_null_state_is_a_pair_but_no_faaf_row():
    row = {"context": "Ana: 18.", "belief_state": None, "chosen_friction": "Why?", "rejected_friction": "No."}
    assert texts(DPO(), "smollm2", **row) == ["Why?<|im_end|>\n", "No.<|im_end|>\n"]
    with pytest.raises(UnusableRow, match="state is empty"):
        encoded(FAAF(), "smollm2", **row)
