"""Units of measure and currencies: how they are spelt, and which can be converted.

The table is small and exact. A library such as Pint would also read codes such as ``2a`` or ``5K``
as quantities.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_lifelong.data.parse import numbers

# By dimension, the size of each unit under its spellings. The first spelling is its name.
_TABLE: dict[str, dict[str, float]] = {
    "mass": {
        "µg|μg|mcg": 1e-6,
        "mg": 1e-3,
        "g|gm|gram|grams": 1,
        "kg|kgs|kilo|kilos|kilogram|kilograms": 1e3,
        "tonne|tonnes": 1e6,
        "oz|ounce|ounces": 28.349523125,
        "lb|lbs": 453.59237,
    },
    "length": {
        "µm|μm": 1e-6,
        "mm": 1e-3,
        "cm": 1e-2,
        "m|metre|metres|meter|meters": 1,
        "km|kms": 1e3,
        "in|inch|inches": 0.0254,
        "ft|foot|feet": 0.3048,
        "yd|yard|yards": 0.9144,
        "mi|mile|miles": 1609.344,
    },
    "area": {
        "m²|m2|sqm|sq m": 1,
        "km²|km2": 1e6,
        "ha|hectare|hectares": 1e4,
        "ft²|ft2|sqft|sq ft": 0.09290304,
        "acre|acres": 4046.8564224,
    },
    "volume": {
        "ml|mL|cc": 1,
        "cl": 10,
        "dl": 100,
        "l|L|litre|litres|liter|liters": 1e3,
        "m³|m3": 1e6,
    },
    "time": {
        "ms": 1e-3,
        "s|sec|secs|second|seconds": 1,
        "min|mins|minute|minutes": 60,
        "h|hr|hrs|hour|hours": 3600,
        "day|days": 86_400,
        "week|weeks|wk|wks": 604_800,
    },
    "calendar time": {"month|months|mo": 1, "year|years|yr|yrs": 12},
    "speed": {"km/h|kph|kmh": 1, "m/s": 3.6, "mph": 1.609344, "knot|knots": 1.852},
    "temperature": {"°C|ºC|℃|° C|degC": 1, "°F|ºF|℉|° F|degF": 5 / 9},
    "energy": {"kJ": 1, "MJ": 1e3, "kcal": 4.184, "Wh": 3.6, "kWh": 3600, "MWh": 3.6e6},
    "power": {"W|watt|watts": 1, "kW": 1e3, "MW": 1e6},
    "pressure": {"Pa": 1, "hPa|mbar": 100, "kPa": 1e3, "bar": 1e5, "psi": 6894.757293168},
    "frequency": {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9},
}
# These have no certain size: a GB may be 1,000 or 1,024 MB, and there are two gallons.
_UNCONVERTED = "KB|kB MB GB TB hp gal V mAh mmHg bpm rpm dB ppm px pcs °|deg"
_TABLE |= {spellings: {spellings: 1} for spellings in _UNCONVERTED.split()}
_SIZES = {
    spellings.split("|")[0]: (dimension, size)
    for dimension, sizes in _TABLE.items()
    for spellings, size in sizes.items()
}
_ZEROS = {"°F": 32.0}  # The reading at the zero of its dimension.
_NAMES = {
    spelling: spellings.split("|")[0]
    for sizes in _TABLE.values()
    for spellings in sizes
    for spelling in spellings.split("|")
}
# In these, another case means another thing: MM is a million, Ft a forint, and Mb a megabit.
_CASED = ("mm", "ft", "ms", "MJ", "MW", "MWh", "KB", "kB", "MB", "GB", "TB")
_FOLDED = {key.lower(): name for key, name in _NAMES.items() if len(key) > 1 and key not in _CASED}
_SUFFIX = (
    r"^(?P<number>(?:[a-z ]+ )?[-+<>=≤≥\x{2212} ]*[0-9.,' ]*[0-9]\+?)(?P<space>[ \x{a0}\x{202f}]?)"
    r"(?P<unit>[A-Za-zµμ°º℃℉][A-Za-zµμ²³23/ ]{0,19})\.?$"
)
_COMPOUND = r"(?:[0-9]{1,6} ?(?:[A-Za-z]{1,7}|['\"]),? ?){2,4}"
_PART = re.compile(r"(\d+) ?([A-Za-z]+|['\"])")
_SHORT = {"'": "ft", '"': "in", "d": "day"}  # These are units only beside another.
_WORD = re.compile(r"[^\W\d]{2,}(?:/\w+)?|\w/\w+")
_NOT_UNITS = re.compile(
    r"(?i)[ap]m|[cd]r|st|nd|rd|th|mm|[mb]n|(?:[mb]illion|thousand|lakh|crore)s?|plus|"
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|[eo]m?ber)?"
)
# The currencies that a sign or a word may stand for.
_CURRENCIES = {
    "$": "USD",
    "DOLLAR": "USD",
    "DOLLARS": "USD",
    "EUROS": "€",
    "¥": "JPY CNY",
    "￥": "JPY CNY",
    "円": "JPY",
    "JP¥": "JPY",
    "元": "CNY",
    "CN¥": "CNY",
    "RMB": "CNY",
    "KR": "SEK NOK DKK ISK",
    "RS": "₹ PKR LKR",
    "ZŁ": "PLN",
    "KČ": "CZK",
    "FT": "HUF",
    "FR": "CHF",
    "SFR": "CHF",
    "LEI": "RON",
    "RP": "IDR",
    "RM": "MYR",
    "TL": "TRY",
    "₺": "TRY",
    "₩": "KRW",
    "원": "KRW",
    "₽": "RUB",
    "РУБ": "RUB",
    "₴": "UAH",
    "ГРН": "UAH",
    "฿": "THB",
    "₪": "ILS",
    "₫": "VND",
    "₦": "NGN",
    "₱": "PHP",
    "R": "ZAR",
    "KSH": "KES",
    "R$": "BRL",
    "A$": "AUD",
    "AU$": "AUD",
    "C$": "CAD",
    "CA$": "CAD",
    "HK$": "HKD",
    "NZ$": "NZD",
    "S$": "SGD",
    "MX$": "MXN",
    "NT$": "TWD",
}
_DOLLARS = {"AUD", "CAD", "HKD", "NZD", "SGD", "MXN", "TWD", "BRL", "ARS", "CLP", "COP"}


def split(text: pd.Series, expected: str = "") -> tuple[pd.Series, np.ndarray | None]:
    """Take the units of measure off cells such as ``42 kg``.

    A word that is not in the table, as in ``3 rooms``, is a unit if it is the ``expected`` one or
    if every number has it.

    Returns:
        The cells without their units, and each cell's unit; ``None`` if no cell has one.
    """
    if not numbers.matches(text, r".*[0-9].*[A-Za-z°²³℃℉\"][23.]?").any():
        return text, None
    if (is_compound := numbers.matches(text, _COMPOUND)).any():
        sums = {cell: _summed(cell) for cell in text[is_compound].unique()}
        text = text.mask(is_compound, text.map(sums))
    array = pa.array(text.array, pa.large_string())
    number, space, suffix = pc.extract_regex(array, _SUFFIX).flatten()
    codes, suffixes = pd.factorize(pd.arrays.ArrowStringArray(suffix))
    known = _in_context([*map(_name, suffixes), "", expected])
    names = np.array(known[:-1], object)[codes]
    is_spaced = np.array(pc.not_equal(space, "").fill_null(False), bool)
    words = np.array([*map(_word, suffixes), ""], object)[codes]
    words[~is_spaced | (names != "")] = ""
    shown = set(words[numbers.matches(text, numbers.HAS_DIGIT)])
    names = np.where((words != "") & (len(shown) == 1 or words == expected), words, names)
    if not (has_unit := names != "").any():
        return text, None
    stripped = pd.arrays.ArrowStringArray(pc.if_else(has_unit, number, array))
    return pd.Series(stripped, text.index, name=text.name), names


def _summed(cell: str) -> str:
    """Write a measure such as ``1h 30m`` or ``5 ft 11 in`` in its last unit, if it is one."""
    counts, suffixes = zip(*_PART.findall(cell), strict=True)
    names = _in_context([_SHORT.get(suffix) or _name(suffix) for suffix in suffixes])
    if "" in names or len(set(map(dimension, names))) > 1 or len(set(names)) < len(names):
        return cell
    parts = zip(counts, names, strict=True)
    total = sum(int(count) * _SIZES[name][1] / _SIZES[names[-1]][1] for count, name in parts)
    return f"{round(total)} {names[-1]}" if abs(total - round(total)) < 1e-6 else cell


def _in_context(names: list[str]) -> list[str]:
    """Read ``m`` as minutes if the other units are of time."""
    is_time = set(map(dimension, set(names) - {"", "m"})) == {"time"}
    return ["min" if is_time and name == "m" else name for name in names]


def _name(suffix: str) -> str:
    return _NAMES.get(suffix) or _FOLDED.get(suffix.lower(), "")


def _word(suffix: str) -> str:
    """Return a word that may be a unit, in the singular and in lower case."""
    if not _WORD.fullmatch(suffix) or _NOT_UNITS.fullmatch(suffix) or is_currency(suffix):
        return ""
    return re.sub(r"(?<=x)es$|(?<=[cs]h)es$|(?<=\w[^s/])s$", "", suffix.lower())


def named_in(column_name: str) -> str:
    """Return the unit that ends a name such as ``weight_kg`` or ``Weight (kg)``, if any."""
    return _name(re.split(r"[\s_(\[]", column_name.rstrip(")] "))[-1])


def dimension(unit: str) -> str:
    """Return what a unit measures. A unit that cannot be converted is its own dimension."""
    return _SIZES[unit][0] if unit in _SIZES else unit


def converted(values: np.ndarray, unit: str, into: str) -> np.ndarray:
    """Convert values to another unit of the same dimension."""
    if unit == into:
        return values
    return (values - _ZEROS.get(unit, 0)) * _SIZES[unit][1] / _SIZES[into][1] + _ZEROS.get(into, 0)


def is_currency(unit: str) -> bool:
    """Tell whether a unit is a currency."""
    return unit in _CURRENCIES or (unit not in _SIZES and numbers.is_currency(unit))


def is_same_currency(written: str, known: str) -> bool:
    """Tell whether a cell's currency may be a column's, as ``$`` may in a column of ``CAD``."""
    codes, known_codes = (set(_CURRENCIES.get(unit, unit).split()) for unit in (written, known))
    return bool((codes | _DOLLARS if written == "$" and known != "$" else codes) & known_codes)
