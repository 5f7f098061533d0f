"""Rewrites an answer so that Math-Verify reads its whole value and ignores its unit."""

import re
from collections.abc import Callable
from decimal import Decimal
from unicodedata import normalize

NUMBER = r"(?<![\w.,])\d+(?:,\d{3})*(?:\.\d+)?"
GAP = r"(?:[ ~]|\\[ ,;!]){0,3}"
TEXT = r"\\(?:text(?:rm|bf)?|mathrm|mbox)\{"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


def _scaled(found: re.Match[str]) -> str:
    value = Decimal(found["number"].replace(",", "")) * SCALES[found["scale"].lower()]
    return f"{value.normalize():f}{found['text'] or ''}"


# Notations that Math-Verify would miss, or read as other numbers.
NOTATIONS: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    ("[⁰¹²³⁴-⁹⁻]+", lambda found: f"^{{{normalize('NFKC', found[0])}}}"),
    ("[₀-₉]+", lambda found: f"_{{{normalize('NFKC', found[0])}}}"),
    (r"(?:(?<=\d) )?([¼-¾⅐-⅞])", lambda found: r"\frac{" + normalize("NFKC", found[1]).replace("⁄", "}{") + "}"),
    (r"(?i)−|\b(?:negative|minus) (?=\d)", "-"),
    (r"(?:√|\bsquare root of )(\d+)", r"\\sqrt{\1}"),
    (r"(?<=\d) ?°[CF]?", ""),
    (rf"{TEXT}(\d[^{{}}]*)\}}", r"\1"),
    ("π", r"\\pi "),
    (r"(?<=\d)_(?=[\d{])", "b_"),  # a base would be dropped; as a factor, it equals only the same base
    (rf"(?i)(?P<number>{NUMBER}){GAP}(?P<text>{TEXT})? ?(?P<scale>{'|'.join(SCALES)})s?\b", _scaled),
    (r"\$(?=\d[^$\n\\]*\s\$[\d<])|(?<=-)\$(?=\d[\d,.]*(?!\S))", ""),  # prices are no LaTeX
    (r"(?<![\w./])(\d+) (\d+)/(\d+)(?![\w/]|\.\d)", r"\1\\frac{\2}{\3}"),  # 3 1/2 is not 2
    (r"(?<=\d)e\+?(-?)0*(\d+)\b", r"E\1\2"),  # 1e-05 has no Euler's number in it
    (r"(?:(?<=\s)\((?=-?[\d,.]+\))|(?<=[a-z]):|[~≈\"])(?=-?\d)", r"\g<0> "),  # a number needs a space first
)

# Math-Verify's own units include t, c and ab, and any \text{…}. Here a letter that touches a number is a variable.
SYMBOL = r"(?:[cdkmn]m|[km]g|m[lLs]|k?Hz|kWh?|[km]ph|ft|in|yd|mi|lbs?|oz|hrs?|min|sec|sq|[ap]m|st|nd|rd|th)\b"
LETTER = r"[mgshlLJKNVW]\b"
POWER = r"(?:\^(?:\d|\{-?\d\}))?"
VALUE_WORD = (
    r"(?i:\w*illions?|thousands?|hundreds?|dozens?|squared|cubed|factorial|halves|thirds|(?:four|fif|six|eigh|ten)ths"
    r"|hundredths|thousandths|or (?:more|less|fewer)|and a half|pi)\b"
)
UNIT = re.compile(
    rf"(?:(?<=[\d}}])|(?<=\\pi)|(?<=\\circ))"
    rf"(?:{GAP}/?{TEXT}(?! ?[eikxyz]\}}|[^{{}}]*\b(?:{VALUE_WORD}|not\b))[^{{}}\d]*{POWER}\}}{POWER}){{1,3}}"
    rf"(?=[ .]*(?:\Z|[$,]|\\[)\]]))"
    rf"|(?<=\d)(?:{GAP}{SYMBOL}| {LETTER})(?:/[a-z]+)?{POWER}(?! ?[-+*/^_=(\d])"
)
WORDS_AFTER = re.compile(
    rf"((?:[a-z] ?= ?)?(?:[-\d ,./${{}}]|\\(?:\$|d?frac|sqrt|pi))*(?:[\d}}]|\\pi)) ?"
    rf"(?:[ /](?!{VALUE_WORD}|not\b|abc|xyz)(?:[A-Za-z]{{3,}}|{SYMBOL}|(?:an?|of)(?= )){POWER}){{1,4}}"
)
SPACED_NUMBERS = re.compile(r"[\d.]+(?: +[\d.]+)+")  # in LaTeX, they would be added up
THOUSANDS = re.compile(r"\d{1,3}(?: \d{3})+")

DELIMITED = r"\\\(.{0,500}?\\\)|\\\[(?s:.{0,2000}?)\\\]|(?<!\\)\$\$?[^$]+\$\$?"
BARE_LATEX = r"(?<!\S)(?=\S*(?:\\[a-z]|\^\{|\dE-?\d))\S*[^\s.,;]"
VARIABLE = rf"(?!{SYMBOL}|{LETTER})(?:abc|xyz|[A-Za-z]{{1,2}})(?:_\{{?\d+\}}?)?"
TERM = rf"(?:\d+(?:\.\d+)?(?:{VARIABLE}| [xyz](?! ?[\d$(]))?|[a-z]){POWER}(?!\w)"
EXPRESSION = rf"(?<![\w.'’/])-?{TERM}(?:(?!/{LETTER})(?: ?[-+*/] ?| [<>≤≥] ){TERM}){{0,20}}"
FORMULA = re.compile(rf"(?P<delimited>{DELIMITED})|(?P<latex>{BARE_LATEX})|{EXPRESSION}")
VALUE = rf"\**(?:\$[^$\s]+\$|\\\([^()]+\\\)|\$?-?{NUMBER}(?:/\d+)?)"
NOT = r"(?:\b(?:not|never|cannot)|n['’]t|≠|!=)\**(?: (?:be|equals?|to|exactly))* ?"
# Numbers that a sentence mentions without giving them as its answer.
ASIDES = (
    (rf"(?:(?:,|\band|\bbut) not |\(not |\bthan ){VALUE}", " "),
    (rf"(?i){NOT}{VALUE}|{NUMBER}[ -]{VALUE_WORD}", r" \\(\\text{unknown}\\)"),
    (rf"(?<![/\d])(-?{NUMBER}),? or (-?{NUMBER})(?![\w/%]|\.\d)", r"\\(\1, \2\\)"),
)


def normalized(answer: str) -> str:
    for pattern, replacement in NOTATIONS:
        answer = re.sub(pattern, replacement, answer)
    if quantity := WORDS_AFTER.fullmatch(answer.removesuffix(".")):
        answer = quantity[1]
    answer = UNIT.sub("", answer)
    if SPACED_NUMBERS.fullmatch(answer):
        return ("" if THOUSANDS.fullmatch(answer) else ", ").join(answer.split())
    return answer


def searchable(sentences: str) -> str:
    """Outside of LaTeX's delimiters, Math-Verify sees only digits: it would take 2\\sqrt{3}, 2x or "not 2" for 2."""
    for pattern, replacement in ASIDES:
        sentences = re.sub(pattern, replacement, sentences)
    return FORMULA.sub(_delimited, sentences)


def _delimited(found: re.Match[str]) -> str:
    is_algebra = re.search(r"\d", found[0]) and re.search("[A-Za-z]", found[0])
    return rf"\({found[0]}\)" if found["latex"] or (is_algebra and not found["delimited"]) else found[0]
