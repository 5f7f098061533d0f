"""Parses a served model's reply into a choice. An ambiguous reply is a fault, and is never guessed at."""

import re
from dataclasses import replace

from frictive.inference.replies import Token
from frictive.inference.requests import CUT_OFF, NO_OPTION, Answer, Decide

DECORATION = re.compile(r"[*_`\"\[\]()$]|(?:/| out of )\s*\d+")
LABEL = r"(?:final )?(?:answer|score|rating|verdict|choice)(?: is:?|:)\s*"
NOUN = r"(?:intervention |option )?"
CLOSE = r"(?=\s*?(?:[\n.,:;!—]|\Z)| - | because\b)"
FEW_WORDS = 3


def chosen(text: str, options: tuple[str, ...], *, ended: bool) -> Answer:
    """The option after `Answer:`, or that the reply opens with, or the only one that a very short reply names."""
    plain = DECORATION.sub("", text).strip()
    any_option = _any_of(options)
    found = re.findall(rf"{LABEL}{NOUN}{any_option}{CLOSE}", plain, re.I) or re.findall(
        rf"\A{NOUN}{any_option}{CLOSE}", plain, re.I
    )
    if not found and ended and _is_plain(plain, options):
        found = re.findall(any_option, plain, re.I)
    picks = [option for option in options if option.lower() in map(str.lower, found)]
    if len(picks) != 1:
        return Answer(text.strip(), fault=NO_OPTION if ended else CUT_OFF)
    return Answer(picks[0], tuple(float(option in picks) for option in options))


def decision_in(reply: str) -> str:
    """The first line of a friction agent's reply, if that is a decision."""
    first_line = reply.strip().partition("\n")[0].strip()
    return first_line if first_line in Decide.options else ""


def decided(reply: str, tokens: list[Token]) -> Answer:
    """The probabilities of Speak and Wait, from the decision's first token. Without any, the written word gets 1."""
    word = decision_in(reply)
    token = next((token for token in tokens if _starts(word or reply.strip(), token.token)), None)
    listed = [other for other in (token.top_logprobs or ()) if other.logprob is not None] if token else []
    weights = [
        max((other.probability for other in listed if _starts(option, other.token)), default=0)
        for option in Decide.options
    ]
    if any(weights):
        probabilities = [other.probability for other in listed]
        unlisted = max(0, min(*probabilities, 1 - sum(probabilities)))  # the most that any other token can have
        weights = [weight or unlisted for weight in weights]
    elif word:
        weights = [float(option == word) for option in Decide.options]
    else:
        return Answer(reply.strip(), fault=NO_OPTION)
    return Answer(Decide.options[weights.index(max(weights))], tuple(weight / sum(weights) for weight in weights))


def _starts(text: str, token: str) -> bool:
    return bool(token.strip()) and text.startswith(token.strip())


def _any_of(options: tuple[str, ...]) -> str:
    """A pattern for any option as a whole word or number, such as 20 or 20g. A single letter must be a capital."""
    spellings = [re.escape(option) if len(option) > 1 else f"(?-i:{re.escape(option)})" for option in options]
    return rf"(?<![\w.])({'|'.join(spellings)})(?:(?<=\d)g)?(?![\w']|[.,]\d)"


def _is_plain(text: str, options: tuple[str, ...]) -> bool:
    """Whether the text is so simple that naming an option means picking it."""
    if options == ("A", "B"):
        return bool(re.search(r"\b[AB] (?:wins|(?:is|was) (?:the )?(?:better|best)|better)\b", text))
    return len(text.split()) <= FEW_WORDS and not re.search(r"\bnot\b|n't", text, re.I)


def weighed(answer: Answer, options: tuple[str, ...], tokens: list[Token]) -> Answer:
    """Adds the options' probabilities at the chosen token, so that ratings are seldom tied."""
    token = next((candidate for candidate in tokens if candidate.token.strip() == answer.text), None)
    # A digit that was not picked may have been the start of a longer option.
    clear = [
        option
        for option in options
        if option == answer.text or not any(other != option and other.startswith(option) for other in options)
    ]
    others = (token.top_logprobs or ()) if token else ()
    weights = [
        sum(other.probability for other in others if other.token.strip() == option and option in clear)
        for option in options
    ]
    total = sum(weights)  # NaN if the server left an option's probability out
    return replace(answer, scores=tuple(weight / total for weight in weights)) if total > 0 else answer
