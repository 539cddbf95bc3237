"""Numbers, amounts and times of day as spreadsheets and people write them.

The patterns run in Arrow's RE2, whose time is linear in a cell's length.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_CODES = (
    "AED ARS AUD BDT BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK "
    "JPY KES KRW KWD LKR MAD MXN MYR NGN NOK NZD PEN PHP PKR PLN QAR RMB RON RSD RUB SAR SEK SGD "
    "THB TRY TWD TZS UAH UGX USD VND XAF XOF ZAR"
)
_WORDS = "euros? dollars? kr zł kč lei rs rp rm s?fr tl ksh руб грн лв 元 円 원"  # noqa: RUF001
_CURRENCY = (
    rf"(?:[A-Z]{{1,3}}\$|\$US|C?[A-Z]{{0,2}}¥|\p{{Sc}}|{_CODES.replace(' ', '|')}"
    rf"|(?i:usd|eur|gbp|{_WORDS.replace(' ', '|')})\.?|Ft|R )"
)
_CURRENCY_ALIASES = {"US$": "USD", "$US": "USD", "EUR": "€", "EURO": "€", "GBP": "£", "INR": "₹"}
_BEFORE, _AFTER = rf"^([-+( <>=≤≥]*)({_CURRENCY}) *", rf" *({_CURRENCY})([-+) ]*)$"
_POWERS = {"[kK]": "e3", "[mM]n?": "e6", "[bB]n?": "e9"}
_BOUND = r"(?:[<>]=?|[≤≥]|(?i:over|under|more than|less than|at least|up to) ) *"
_OPEN = r" *(?:\+|(?i:(?:or|and) (?:more|over|above|older|up|less|fewer|under)))"
HAS_DIGIT = r"(?s).*[0-9\x{ff10}-\x{ff19}].*"
PLAIN = r"[+-]?[0-9.,]*(?:[0-9.][eE][+-]?[0-9]+)?"
SERIAL = r"[1-7][0-9]{4}(?:\.[0-9]+)?"  # a spreadsheet's number for a day from 1927 to 2119
GROUPED = r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
CERTAIN_COMMA = (
    r"[+-]?(?:[0-9.' ]*[0-9],(?:\d{1,2}|\d{4,})|(?:0|\d{4,}|[0-9.' ]*[.' ]\d{3}),[0-9]+)"
)
_SIXTY = "[0-5][0-9]"
CLOCK = (
    rf"(?:([0-9]{{1,9}}) days?,? )?([0-9]{{1,9}})[:h]({_SIXTY})"
    rf"(?::({_SIXTY}(?:\.[0-9]+)?))?"
)
_HALF_DAY = r"(0?[1-9]|1[0-2])(?:[:.]([0-5][0-9](?::[0-9.]+)?))? ?(?i:([ap])\.?m\.?)"
SHORT_CLOCK = rf"[0-9]{{1,9}}:{_SIXTY}"
TWO_PARTS = rf"[0-9]{{1,9}}[:h]{_SIXTY}|{_HALF_DAY}"
LAP = rf"([0-9]{{1,9}}):({_SIXTY}[.,][0-9]+)"  # Only seconds have a fraction.
ANY_CLOCK = f"{CLOCK}|{_HALF_DAY}|{LAP}"
UNCLEAR_CLOCK = "may be hours and minutes, or minutes and seconds. Write all three parts"
_DOTTED = rf"([01]?[0-9]|2[0-4])\.({_SIXTY})"


def grammar(decimal: str) -> str:
    """Return the pattern of a bare number. Digits may be grouped in threes, or as in India."""
    point, group = re.escape(decimal), "[ '.]" if decimal == "," else "[ ',]"
    indian = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if decimal == "." else ""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+{indian})"
    digits = rf"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"
    return rf"(?:[+-]?(?:{digits}|(?i:inf|infinity)))"


ANY = f"{grammar('.')}|{grammar(',')}|{ANY_CLOCK}"
_IS_BOUND = rf"{_BOUND}(?:{ANY})|(?:{ANY}){_OPEN}"


def _replaced(text: pd.Series, *pairs: tuple[str, str]) -> pd.Series:
    array = pa.array(text.array, pa.large_string())
    for pattern, replacement in pairs:
        array = pc.replace_substring_regex(array, pattern, replacement)
    return pd.Series(pd.arrays.ArrowStringArray(array), text.index, name=text.name)


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Mark the cells whose whole text matches a pattern."""
    array = pa.array(text.array, pa.large_string())
    return np.array(pc.match_substring_regex(array, f"^(?:{pattern})$"), bool)


def bare(text: pd.Series) -> pd.Series:
    """Strip currencies and percent signs, and normalise minus signs and spaces."""
    if matches(text, r"[+-]?[0-9.,]*").all():
        return text
    if matches(text, r".*[\x{ff10}-\x{ff19}].*").any():  # full-width digits
        text = text.str.normalize("NFKC")
    return _replaced(
        text,
        (r"[\x{2212}\x{2013}\x{2014}]", "-"),
        (r"[\x{a0}\x{202f}\x{2009}]", " "),
        (r"\x{2019}", "'"),
        (rf"^(?:{_CURRENCY} *-|- *{_CURRENCY})$", "0"),  # an accountant's zero
        *(
            (rf"^(-?{_CURRENCY} ?[0-9.,]*[0-9]) ?{key}$", rf"\1{power}")
            for key, power in _POWERS.items()
        ),
        (_BEFORE + r"([-+(.,0-9])", r"\1\3"),
        (r"([0-9).,-])" + _AFTER, r"\1\3"),
        (r"([0-9.)]) *%(\)?\+?)$", r"\1\2"),
        (r"^%([0-9])", r"\1"),
        (r"^([0-9][0-9.,' ]*)[.,]--?$", r"\1"),
        (r"^\( *([0-9.,][0-9.,' ]*?) *\)$", r"-\1"),
        (r"^([0-9.,][0-9.,' ]*[0-9]) ?-$", r"-\1"),
        (r"^([+-]) +", r"\1"),
    )


def currencies(text: pd.Series) -> pd.Series:
    """Return each cell's currency, or an empty string if it has none."""
    before = _replaced(text, (f"{_BEFORE}.*|^.*$", r"\2"))
    after = _replaced(text, (f"^.*?[0-9).,-]{_AFTER}|^.*$", r"\1"))
    # In $20 CAD, the code says which dollar it is.
    units = before.mask((before == "") | (after.str.len() > 1), after)
    return units.str.upper().str.strip(" .").replace(_CURRENCY_ALIASES)


def is_currency(text: str) -> bool:
    """Tell whether some text names a currency."""
    return bool(matches(pd.Series([text], dtype="string"), _CURRENCY)[0])


def are_dotted_clocks(text: pd.Series) -> bool:
    """Tell whether filled cells are times such as ``18.00.00`` or ``08.30``.

    With three parts, many must be impossible as dates. With two, some need a leading zero.
    """
    if not len(text) or not re.fullmatch(rf"{_DOTTED}(?:\.{_SIXTY})?", text.iloc[0]):
        return False
    if matches(text, _DOTTED).all():
        return bool(text.nunique() >= 5 and matches(text, "0[0-9].*").any())
    if not matches(text, rf"{_DOTTED}\.{_SIXTY}").all():
        return False
    parts = text.drop_duplicates().str.split(".", expand=True).to_numpy(int).T
    is_day, is_month = (parts >= 1) & (parts <= 31), (parts >= 1) & (parts <= 12)
    as_dates = (is_day[0] & is_month[1], is_month[0] & is_day[1], is_month[1] & is_day[2])
    return all(is_date.mean() < 0.75 for is_date in as_dates)


def undotted(text: pd.Series, *, two_parts: bool = True) -> pd.Series:
    """Write times such as ``18.00.00``, and optionally ``18.00``, with colons."""
    text = _replaced(text, (rf"^{_DOTTED}\.({_SIXTY})$", r"\1:\2:\3"))
    return _replaced(text, (f"^{_DOTTED}$", r"\1:\2")) if two_parts else text


def is_bound(text: pd.Series) -> np.ndarray:
    """Mark open-ended numbers such as ``3+`` and ``<5``, among cells that ``bare`` returned."""
    return matches(text, _IS_BOUND)


def unbounded(text: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Strip bounds to numbers. Also return what to add: 1 for ``>3``, -1 for ``<3``, else 0."""
    above, below = (
        matches(text, rf"(?:{sign}|(?i:{words}) ) *-?[0-9]+")
        for sign, words in ((">", "over|more than"), ("<", "under|less than"))
    )
    plain = _replaced(text, (f"^{_BOUND}", ""), (f"{_OPEN}$", ""))
    return text.mask(is_bound(text), plain), above.astype(float) - below


def in_24_hours(clock: str) -> str:
    """Turn a time such as ``2:30 pm`` into ``14:30``, anywhere in the text."""

    def convert(match: re.Match[str]) -> str:
        return f"{int(match[1]) % 12 + 12 * (match[3] in 'pP'):02}:{match[2] or '00'}"

    return re.sub(rf"(?<![\d:.]){_HALF_DAY}", convert, clock)


def seconds(clock: str) -> float:
    """Read a duration or a time of day as seconds. Two whole parts mean hours and minutes."""
    if lap := re.fullmatch(LAP, clock):
        return 60 * int(lap[1]) + float(lap[2].replace(",", "."))
    match = re.fullmatch(CLOCK, in_24_hours(clock))
    if not match:
        return np.nan
    return float(np.dot([float(part or 0) for part in match.groups()], [86_400, 3600, 60, 1]))


def has_thousands_points(text: pd.Series, *, is_expected: bool = False) -> bool:
    """Tell whether bare cells such as ``861`` and ``1.867`` are whole numbers.

    With a decimal point, either all cells would have three decimals, or some would have fewer.
    """
    grouped, small = matches(text, GROUPED), matches(text, "[+-]?[0-9]{1,3}")
    if not (grouped.any() and (grouped | small | ~matches(text, ".*[0-9].*")).all()):
        return False
    large = text[grouped].drop_duplicates()
    if is_expected or matches(large, r".*\..*\..*").any():
        return True
    whole = text[small].astype(float).abs()
    if whole[whole > 0].nunique() < 2:
        return False
    is_apart = whole.median() > 5 * large.astype(float).abs().median()
    return bool(len(large) >= 30 or large.str.endswith("0").any() or is_apart)
