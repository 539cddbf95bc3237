"""Headings and labels that name a period, such as "Jan 2024", or a total, such as "Subtotal"."""

import re
from functools import lru_cache
from typing import NamedTuple

from torch_lifelong.data.parse.cells import plain_name

# These words nearly always mean a sum.
SUM_WORDS = (
    "(?:grand|sub|sous|row|column)[- ]?tota(?:ls?|ux)|total (?:général|generale?|geral|result)"
    "|totale complessivo|totals?|totale[ns]?|totaux|totali|totais|totalt|(?:sub|eind)?totaal"
    "|subtotale|[a-z]{0,9}summe|(?:ins)?gesamt|(?:gesamt|teil)ergebnis|zusammen"
    "|gesamt(?:betrag|wert|jahr)|totalsumma?|delsumma?|kokku|kopā|iš viso|skupaj|samlet|общо"
    "|sum|summa|suma|soma|somma|somme|i alt|yhteensä|razem|ogółem|celkem|spolu|összesen|ukupno"
    "|(?:genel |ara )?toplam|jumlah|tổng(?: cộng)?|σύνολο|(?:общий )?итого?|всего|всього|разом"
    "|المجموع|الإجمالي|कुल|รวม|合計|小計|総計|總計|合计|小计|总计|汇总|集計|計|합계|소계|총계"
)
# These are as often the name of an ordinary category.
MEAN_WORDS = (
    "average|avg|mean|durchschnitt|mittelwert|moyenne|promedio|média|media|gemiddelde?|среднее"
    "|平均|평균"
)
OTHER_WORDS = (
    f"{MEAN_WORDS}|all|overall|combined|both|whole|ytd|full year|annual|alle|tous|todos|tutti"
    "|ensemble|ergebnis|全体|전체"
)
TOTAL_WORDS = f"{SUM_WORDS}|{OTHER_WORDS}"
_WORD = rf"(?P<word>(?P<sum>{SUM_WORDS})|{OTHER_WORDS})"
_GAP = r"(?:[\W_]+|(?<=[\u3040-\ud7a3])|(?=[\u3040-\ud7a3]))"  # East Asian words need no space.
_TOTAL_FORMS = [
    re.compile(rf"[\W_]*{form}[\W_]*")
    for form in (
        f"{_WORD}(?P<rest>)",
        rf"(?P<rest>.+?){_GAP}{_WORD}",
        rf"{_WORD}{_GAP}(?:(?:for|of|de|für) )?(?P<rest>.+?)",
    )
]
MAX_LENGTH = 60  # Longer texts are no headings.

_MONTH = (
    "(?:jan(?:uary?|vier|v)?|feb(?:ruary?)?|mar(?:ch|s|zo)?|apr(?:il)?|ma[yi]o?|jun[eio]{0,2}"
    "|jul[yio]{0,2}|aug(?:ust)?|sep(?:t|tember)?|o[ck]t(?:ober)?|nov(?:ember)?|de[cz](?:ember)?"
    "|märz?|février|avril|juin|juillet|août|(?:septi?em|octo|octu|novi?em|décem|diciem)bre"
    r"|enero|febrero|abril|agosto)\.?"
)
_YEAR = r"(?:1[89]|2[01])\d\d"
_ANY_YEAR = rf"(?:fy ?)?(?:{_YEAR}|'?\d\d)"


def _in_any_year(part: str) -> str:
    return rf"(?:{_ANY_YEAR}[-/_ ]?)?(?:{part})|(?:{part}),?[-/_ ]?{_ANY_YEAR}"


_PERIODS = {
    "day": (
        r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[t ]\d\d:[\d:]+)?"
        rf"|{_YEAR}[01]\d[0-3]\d|\d\d?[-. ]+{_MONTH}(?:[- ]{_ANY_YEAR})?|{_MONTH} \d\d?,? {_YEAR}"
        r"|(?:day|d)[_ ]?\d+|(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tue|wed|thu|fri|sat|sun"
    ),
    "week": _in_any_year(r"(?:week|wk|kw|w)[_ ]?\d\d?"),
    # 2011-12 may also be a fiscal year, so all such pairs count as one kind.
    "month": _in_any_year(rf"{_MONTH}|(?:month|m)[_ ]?\d\d?")
    + rf"|{_YEAR}[-/._]?\d\d?|\d\d?[-/.]{_YEAR}|(?:{_YEAR}年)?\d\d?月",
    "quarter": _in_any_year(r"(?:quarter|qtr|q)[_ ]?[1-4]|[1-4]q"),
    "half": _in_any_year("h[12]"),
    "year": rf"(?:fy ?|[xy])?{_YEAR}(?:[-/]{_YEAR}|年)?|fy ?(?:{_YEAR}|\d\d)(?:[-/]\d\d)?"
    r"|year[_ ]?\d\d?",
    "step": r"(?:period|wave|p|t)[_ ]?\d+",
}
_PERIOD = "(?P<period>{})".format("|".join(f"(?P<{k}>{form})" for k, form in _PERIODS.items()))
_PERIOD_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        f"{_PERIOD}(?P<measure>)",
        rf"(?P<measure>\D.*?)(?:[-_.:/ ]+|(?<=[a-z])(?={_YEAR})){_PERIOD}",
        rf"{_PERIOD}[-_.:/ ]+(?P<measure>\D.*)",
    )
]


class Total(NamedTuple):
    """A label with a word for a total. ``rest`` is the "york" of "York total"."""

    word: str
    rest: str
    means_sum: bool


class Period(NamedTuple):
    """A heading with a period. ``measure`` is the "sold" of "sold_2024", and ``unit`` is "year"."""

    period: str
    measure: str
    unit: str


@lru_cache(4096)
def total_in(label: str) -> Total | None:
    """Take apart a label that starts or ends with a word for a total."""
    match = _first_match(_TOTAL_FORMS, plain_name(label))
    return Total(match["word"], match["rest"], bool(match["sum"])) if match else None


def period_in(heading: str) -> Period | None:
    """Take apart a heading that starts or ends with a period."""
    if not (match := _first_match(_PERIOD_FORMS, " ".join(heading.split()))):
        return None
    period = re.sub(rf"(?i)^[xy](?={_YEAR})", "", match["period"])  # R puts X before a number.
    return Period(period, match["measure"], next(filter(match.group, _PERIODS)))


def _first_match(forms: list[re.Pattern[str]], text: str) -> re.Match[str] | None:
    if len(text) > MAX_LENGTH:
        return None
    return next(filter(None, (form.fullmatch(text) for form in forms)), None)
