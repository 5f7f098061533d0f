import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from frictive.data.chat.tokens import Tokens
from frictive.data.chat.words import KNOWN_EXPRESSIONS, cuts_at_spaces

PARTS = [*"aeB17.,'s-/ \n\r\t\x1c\x85\xa0\u180e\u2028\u3000\u0301中😀", " ", " ", "  ", "the", "'ll", "<s>", "<mask>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def split(expression):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(expression), "isolated"), BYTES])


def texts(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS, k=draw.randrange(12))) for _ in range(count)]


def backend(pre_tokenizer, normalizer=None, added=()):
    """Its merges are learnt without cuts, so a cut in the wrong place changes the tokens."""
    result = Tokenizer(models.BPE())
    result.pre_tokenizer = BYTES
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    result.train_from_iterator(texts(0, 500), trainer)
    result.pre_tokenizer = pre_tokenizer
    result.normalizer = normalizer
    result.add_special_tokens(["<s>", "</s>", AddedToken("<mask>", lstrip=True), *added])
    ends = [(name, result.token_to_id(name)) for name in ("<s>", "</s>")]
    result.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    return result


CASES = [
    (True, (pre_tokenizers.ByteLevel(add_prefix_space=True),)),
    (True, (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),)),
    *((True, (split(expression), normalizers.NFC())) for expression in KNOWN_EXPRESSIONS),
    (False, (BYTES,)),
    (False, (split(r"\S+ ?"),)),
    (False, (pre_tokenizers.ByteLevel(), normalizers.Strip())),
    (False, (pre_tokenizers.ByteLevel(), None, [AddedToken("the", rstrip=True)])),
    (False, (pre_tokenizers.ByteLevel(), None, ["a e"])),
]


@pytest.mark.parametrize(("by_word", "parts"), CASES)
def test_any_text_has_the_tokenizers_own_tokens(by_word, parts):
    own = backend(*parts)
    tokens = Tokens(PreTrainedTokenizerFast(tokenizer_object=own), "")
    assert cuts_at_spaces(own) == by_word
    for text in texts(1, 1000):
        expected = own.encode(text).ids
        assert tokens.plain(text).tolist() == (expected[1:] if expected[0] == expected[1] else expected), repr(text)
