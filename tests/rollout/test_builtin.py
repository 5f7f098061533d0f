import pytest

from frictive.rollout import builtin


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        ("So she sold 48 + 24 = 72 clips.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("That makes $1,250.", "#### 1,250", 1),
        ("#### 71", "#### 72", 0),
        ("<think>It is 72.</think> I do not know.", "72", 0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        ("-3", -3, 1),
        ("It is 10-3", "-3", 0),
        ("\\boxed{72}\n#### Note 5", "72", 1),
        (r"\boxed{2 \sqrt{3} + 1}", r"2\sqrt{3}+1", 1),
        (r"\boxed{2 \sqrt{3} + 1}", "1", 0),
        ("1", "x^2 + 2x + 1", 0),
        (r"\boxed{\text{Paris}}", "paris", 1),
        ("1/0", "3", 0),
        ("3", None, None),
    ],
)
def test_answers_are_compared_by_value_or_as_text(completion, gold, expected):
    assert builtin.answer([[{"role": "assistant", "content": completion}]], answer=[gold]) == [expected]


def test_the_format_is_one_thinking_block_and_then_an_answer():
    texts = ["<think>a</think> b", "<think>a</think>", "b", "<think>a</think><think>a</think> b"]
    assert builtin.format(texts) == [1, 0, 0, 0]
