import random
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from trl import chat_template_utils

import tiny
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.rollout.episodes.episode import Episode
from frictive.rollout.episodes.replies import ReplyReader
from frictive.rollout.rewards import builtin, math_worker
from frictive.rollout.rewards.group import Group


def earned(completion, gold, reward=builtin.answer, **more):
    [value] = reward([[{"role": "assistant", "content": completion}]], answer=[gold], **more)
    return value


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (r"\boxed{3\frac{1}{2}}", 3.5, 1),
        (r"\boxed{\frac12}", r"\frac{1}{2}", 1),
        (r"$\frac{3}{4}$", 4, 0),
        (r"$\sqrt{2}$", 2, 0),
        ("The answer is 5!", 5, 1),
        ("The answer is 5!", 120, 0),
        (r"The answer is \boxed{5!}", 120, 1),
        ("It is 2²", 2, 0),
        ("It is 2³", 8, 1),
        ("It is 3½", 3, 0),
        ("It is 3½", 3.5, 1),
        ("The answer is 24 cm²", 24, 1),
        ("So she sold 48 + 24 = 72 clips.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("That makes $1,250.", "#### 1,250", 1),
        ("She pays $5 and then $7 more, so $12.", 12, 1),
        ("#### 71", "#### 72", 0),
        ("#### $18", 18, 1),
        ("#### Step 3\nShe has 72 left.", 3, 0),
        ("#### Step 3\nShe has 72 left.", 72, 1),
        ("<think>It is 72.</think> I do not know.", "72", 0),
        (r"<think>So \boxed{72}, or", "72", 0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        ("-3", -3, 1),
        ("It is −3.", -3, 1),
        ("It is 10-3", "-3", 0),
        ("\\boxed{72}\n#### Note 5", "72", 1),
        (r"\boxed{1 + 2 \sqrt{3}}", r"2\sqrt{3}+1", 1),
        (r"\boxed{2 \sqrt{3} + 1}", "1", 0),
        (r"So we get 2\sqrt{3}.", 2, 0),
        (r"So we get 2\sqrt{3}.", r"\sqrt{12}", 1),
        ("So we get 2√3.", 2, 0),
        ("The answer is 2x", 2, 0),
        ("It is 2", r"2\pi", 0),
        ("1", "x^2 + 2x + 1", 0),
        ("(x+1)^2", "x^2 + 2x + 1", 1),
        (r"\boxed{(1, 2]}", "(1, 2)", 0),
        (r"\boxed{3 1/2}", 2, 0),
        ("It takes 3 1/2 hours.", 3.5, 1),
        (r"\boxed{18 dollars}", 18, 1),
        (r"\boxed{18 \text{ cm}}", "18", 1),
        (r"\boxed{3 million}", 3, 0),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{0}", 1e-7, 0),
        (r"\boxed{0.333333}", "1/3", 1),
        (r"First \boxed{3}. Wait, no: \boxed{4}", 4, 1),
        (r"$\boxed{3}$ or $\boxed{4}$", 4, 0),
        (r"$\boxed{3}$ and $\boxed{4}$", "4, 3", 1),
        (r"There are 5, so \boxed{\foo{3}}", 5, 0),
        (r"There are 5, so \boxed{}", 5, 0),
        (r"\boxed{\text{Paris}}", "paris", 1),
        ("The answer is Paris.", r"\text{Paris}", 1),
        (r"\boxed{god}", "dog", 0),
        (r"\boxed{Gemini 11}", "Apollo 11", 0),
        ("Answer: (B)", "B", 1),
        (r"\boxed{x = 5}", 5, 1),
        ("It is 12.", "She buys 5 and then 7 more, so she has 12 apples.", 1),
        ("1/0", "3", 0),
        ("", "3", 0),
        ("0", 0, 1),
        (".5", 5, 0),
        ("Of 5, <answer>72</answer>", 72, 1),
        ("The total is (72).", 72, 1),
        ("Total:72", 72, 1),
        ("It is -$5", -5, 1),
        ("So it is 2^{10}", 2, 0),
        (r"\boxed{2 3}", 5, 0),
        ("#### 1 000", 1000, 1),
        (r"\boxed{-1 + n}", "n-1", 1),
        (r"\boxed{\sin^2 x + \cos^2 x}", 1, 1),
        (r"\boxed{y = 2x + 1}", "2x - y + 1 = 0", 1),
        ("3", None, None),
    ],
)
def test_only_an_equal_answer_earns(completion, gold, expected):
    assert earned(completion, gold) == expected


@pytest.mark.parametrize(
    ("said", "part"),
    [
        *((rf"\boxed{{3{rest}}}", 3) for rest in ("t", "c", "m", "ab", " xy", " squared", " or more", r"\mathrm{i}")),
        *((f"We get 3{rest}.", 3) for rest in ("x", "xy", "k", "⁴", "¾", " million", " fifths", " squared", " or 4")),
        *((f"It is {start} 4.", 4) for start in ("not", "not equal to", "more than", "3 or", "x +", "3x +", "5, not")),
        *((said, 10) for said in (r"\boxed{10_2}", r"\boxed{10_{2}}", "It is 10_2", "It is 10₂")),
        (r"\boxed{3 \text{ million}}", 3),
        (r"\boxed{\frac{1}{2}g}", 0.5),
        (r"\boxed{2\pi rh}", r"2\pi"),
        ("So it is $3t$.", 3),
        ("With $y$ gone, it is 3x.", 3),
        ("It is negative 3.", 3),
        ("It is the square root of 3.", 3),
        ("3 and a half hours", 3),
        ("ab + 1", 1),
        ("x^2 + xy + 1", 1),
        ("So x > 4.", 4),
        ("It is 3 x.", 3),
        ("We get 3abc.", 3),
        ("3x", 3),
        ("3 million", 3),
        ("not 4", 4),
        ("It isn't $4$.", 4),
        (r"\boxed{\text{not } 4}", 4),
        ("I got 2 + 2 = 4, but the answer is not 4.", 4),
    ],
)
def test_a_number_does_not_equal_something_that_it_is_only_part_of(said, part):
    assert (earned(said, part), earned(rf"\boxed{{{part}}}", said)) == (0, 0)


@pytest.mark.parametrize("form", [r"\boxed{24%s}", "The answer is 24%s.", "So it comes to 24%s in all.", "24%s"])
def test_a_unit_changes_no_value(form):
    plain = (" dollars", " cm", "cm", " m", " cm²", " m^2", " m/s²", " km/h", " square feet", " miles per hour", "th")
    latex = (r" \text{ cm}²", r"\text{ cm}^{2}", r"\,\mathrm{m/s^2}", r" \text{ m}", r"\text{ apples a day}")
    for unit in plain + (() if form.startswith("So") else latex):
        assert (earned(form % unit, 24), earned(form % unit, 2)) == (1, 0), unit


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        (r"\boxed{3t}", "t + 2t"),
        (r"\boxed{10_{2}}", "10_2"),
        ("We get 3x + 2.", "2 + 3x"),
        ("It costs $1.5 million.", 1500000),
        (r"\boxed{3 \text{ million dollars}}", 3000000),
        (r"\boxed{1 + ab}", "ab + 1"),
        (r"\boxed{20°C}", 20),
        (r"\boxed{\text{18 dollars}}", 18),
        (r"\boxed{2\text{ cm}, 3\text{ cm}}", "2, 3"),
        ("She makes $15/h.", 15),
        ("She has 3 x 4 = 12 eggs.", 12),
        ("It is 5, not 4.", 5),
        ("It is not 4. It is 5.", 5),
        ("The answer is 7, which is more than 4.", 7),
        ("Since 3x = 12, she has 4.", 4),
        ("It is 2 ¾", 2.75),
        ("It is 10⁻²", 0.01),
        (r"So it is $24 \text{ cm}^2$.", 24),
        (r"\boxed{4\pi \text{ cm}^2}", r"4\pi"),
        (r"\boxed{\frac{1}{2} hour}", 0.5),
        (r"\boxed{x = 5 \text{ m}}", 5),
        (r"\boxed{\$18 a day}", 18),
    ],
)
def test_an_answer_earns_its_whole_value(completion, gold):
    assert earned(completion, gold) == 1


@pytest.mark.parametrize(
    ("completion", "paid"),
    [
        ("The answer is B) 42", "B"),
        ("Answer: **(B)** a red one", "B"),
        ("B. Paris", "B"),
        (r"\boxed{\textbf{(B) } 42}", "B"),
        ("The answer is B) 42 or C) 43", ""),
        ("A) 41\nB) 42\nC) 43", ""),
        ("The answer is A big one", ""),
    ],
)
def test_an_option_counts_by_its_letter_if_it_is_the_only_one(completion, paid):
    assert "".join(letter for letter in "ABC" if earned(completion, letter)) == paid


def test_a_fraction_earns_against_its_value_and_against_neither_of_its_parts():
    draw = random.Random(0)
    forms = (r"\boxed{\frac{%d}{%d}}", r"So it is $\dfrac{%d}{%d}$.", "It comes to %d/%d", r"We get \frac{%d}{%d}.")
    for form in forms * 5:
        top, bottom = draw.sample([3, 7, 11, 13, 97], 2)
        golds = (str(Fraction(top, bottom)), rf"\frac{{{2 * top}}}{{{2 * bottom}}}", top, bottom)
        assert [earned(form % (top, bottom), gold) for gold in golds] == [1, 1, 0, 0]


def test_a_hard_expression_earns_nothing_from_any_thread_and_leaves_the_signals_alone():
    handlers, logged = [signal.getsignal(number) for number in signal.Signals], {}
    with ThreadPoolExecutor(2) as pool:
        hard = pool.submit(earned, r"\boxed{9^{9^{9^{9}}}}", "7", log_metric=logged.__setitem__)
        easy = pool.submit(earned, r"\boxed{3 + 4}", "7")
        assert (hard.result(), easy.result(), earned(r"\boxed{2 + 5}", "7")) == (0, 1, 1)
    assert logged == {"answer_timeouts": 1}
    assert [signal.getsignal(number) for number in signal.Signals] == handlers


def test_no_answer_is_run_as_code(monkeypatch, tmp_path):
    import sympy

    code = f"open('{tmp_path}/ran','w')"
    for form in ("%s", r"\boxed{%s}", r"$\text{%s}$", r"\boxed{f(%s)}", r"\boxed{\max(1, %s)}", "The answer is 1+%s"):
        assert earned(form % code, "x + 1") == 0
    monkeypatch.setattr(math_worker.sympy_parser, "stringify_expr", math_worker.sympy_parser.stringify_expr)
    math_worker._evaluate_only_arithmetic()
    with pytest.raises(ValueError):
        sympy.sympify(code)
    assert sympy.sympify("1 + 2") == 3 and not Path(tmp_path, "ran").exists()


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        ("It is paris, I think.", "Paris", 1),
        ("It is 72.", "48 + 24\n#### 72", 1),
        ("From 2-3 days", "3", 1),
        ("It is -3", "3", 0),
        ("It is 3/4", "3", 0),
        ("It is 3/4", "4", 0),
        (r"$\frac{3}{4}$", "4", 0),
        (r"$\sqrt{2}$", "2", 0),
        ("<think>Paris or Rome", "Paris", 0),
    ],
)
def test_a_mention_is_of_the_answer_itself(completion, gold, expected):
    assert earned(completion, gold, builtin.mentions) == expected


def group(prompt, texts, special=False, response_template=None):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    tokens = tokenizer.encode(f"<|im_start|>assistant\n{prompt}")
    reader = ReplyReader(Encoder(tokenizer, 100), {2}, response_template)
    replies = [reader.read(tokens, [*tokenizer.encode(text), 2]) for text in texts]
    return Group(Example(0, "", {}), [Episode([], replies=[reply], messages=[reply.message]) for reply in replies])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "formats", "answers"),
    [
        ("", [1, 0, 0, 0, 0], [1, 1, 0, 1, 1]),
        ("<think>\n", [0, 1, 0, 0, 0], [1, 1, 0, 0, 1]),
        ("<think>\n\n</think>\n\n", [1, 0, 0, 0, 0], [1, 1, 0, 1, 1]),
    ],
)
def test_reasoning_counts_from_where_the_template_opened_it(prompt, formats, answers, special):
    texts = ["<think>a</think> 9", "a</think> 9", "<think>9</think>", "9", "<think>a</think><think>a</think> 9"]
    drawn = group(prompt, texts, special)
    assert [message["content"] for [message] in drawn.completions] == texts
    assert builtin.format(drawn.completions, drawn.whole_texts) == formats
    assert builtin.answer(drawn.completions, drawn.whole_texts, answer=[9] * 5) == answers


def test_without_a_prompt_to_go_by_either_opening_is_in_the_format():
    assert builtin.format(["<think>a</think> b", "a</think> b", "a</think>", "b"]) == [1, 1, 0, 0]


def test_a_response_template_gives_the_message_that_trl_gives():
    drawn = group("", ["<think>a</think> 9"], response_template=chat_template_utils.qwen3_template)
    assert drawn.completions == [[{"role": "assistant", "reasoning_content": "a", "content": "9"}]]
