"""The representations of the bank, as terms: products of the basis's columns under one variance."""

from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.auto.basis import COSINES, MOST_CURVES, Basis

# The column after the basis's last: an earlier member's shared score, standardised.
CURVE = -1
MOST_CORRELATED, MOST_PRODUCTS, MOST_SLOPES = 48, 160, 256


class Term(NamedTuple):
    """Pairs of columns to multiply. Terms of one family lend each other their variances."""

    family: str
    pairs: list[tuple[int, int]]


class Design(NamedTuple):
    """The shared terms, of which the first is the intercept, and those of each task."""

    shared: list[Term]
    correlated: list[Term]
    own: list[Term]


def _term(family: str, left: range | list[int], right: range | list[int] = range(1)) -> Term:
    return Term(family, list(product(left, right)))


class Designs:
    """Lays out each representation over one basis."""

    def __init__(self, basis: Basis, in_logs: bool) -> None:
        self.parts, varies = basis.parts(), basis.varies.tolist()
        sources = basis.sources.tolist()
        self.groups: dict[int, list[int]] = {}
        for column, source in zip(self.parts.linear, sources, strict=True):
            self.groups.setdefault(source, []).append(column)
        self.varying = {s for s, moves in zip(sources, varies, strict=True) if moves}
        self.time = next(iter(basis.sources[basis.is_time].tolist()), None)
        starts = self.parts.curves[:: COSINES + 1]
        curved = [sources[position] for position in basis.curved.tolist()]
        self.cosines = {
            s: range(at + 1, at + 1 + COSINES) for s, at in zip(curved, starts, strict=True)
        }
        skewed = basis.logarithms[2].tolist()
        self.logs = {s: at for s, at, is_so in zip(curved, starts, skewed, strict=True) if is_so}
        # A skewed column has two forms. Where scores are logarithms, its logarithm comes first.
        self.tamed = self.groups | {source: [column] for source, column in self.logs.items()}
        self.other_forms = {s: (self.groups if in_logs else self.tamed)[s] for s in self.logs}
        self.groups = self.tamed if in_logs else self.groups

    def linear(self) -> Design:
        """Straight lines, shared and of each task."""
        shared = [_term("level", [0]), *(_term("slopes", own) for own in self.groups.values())]
        own = [_term("level", [0])]
        for source, group in self.groups.items():
            if source in self.varying and self.parts.linear.stop - group[0] <= MOST_SLOPES:
                own.append(_term("trend" if source == self.time else "slopes", group))
        return _design([*shared, _term("parents", self.parts.parents)], own, [])

    def alone(self) -> Design:
        """Straight lines of each task, with nothing in common but a level."""
        slopes = _term("slopes", self.parts.linear[-MOST_SLOPES:])
        return _design([_term("level", [0])], [_term("level", [0])], [slopes])

    def curves(self, ranked: list[int]) -> Design:
        """Add a shared curve in each number, and drift and seasons, shared and of each task."""
        shared, correlated, own = self.linear()
        shared += [_term("forms", group) for group in self.other_forms.values()]
        curved = [source for source in ranked if source in self.cosines][:MOST_CURVES]
        shared += [_term("curves", self.cosines[source]) for source in curved]
        shared.append(_term("seasons", self.parts.seasons))
        shared.append(_term("moments", self.parts.moments))
        own.append(_term("seasons", self.parts.seasons))
        for terms, part in ((shared, self.parts.shared_time), (own, self.parts.own_time)):
            width = len(part) // 3
            terms += [_term(f"process {k}", part[k * width : (k + 1) * width]) for k in range(3)]
        if self.time is not None and len(self.parts.parents) <= 60:
            shared.append(_term("parents' trends", self.parts.parents, self.groups[self.time]))
        return _design(shared, correlated, own)

    def interactions(self, ranked: list[int], kept: Design) -> Design:
        """Add products with the shared curve, and of the columns that matter most."""
        shared, correlated, own = map(list, kept)
        correlated.insert(1, _term("scale", [CURVE]))
        bending = [s for s in ranked if s in self.cosines and s in self.varying][:3]
        own += [_term("curves", self.cosines[source][:6]) for source in bending]
        added = [_term("square", [CURVE], [CURVE])]
        added += [_term("scales", self.tamed[source], [CURVE]) for source in ranked]
        if len(self.parts.parents) <= 30:
            added.append(_term("parents' scales", self.parts.parents, [CURVE]))
        if self.time in self.cosines:
            waves = self.cosines[self.time][:4]
            added += [_term("changes", self.tamed[s], waves) for s in ranked if s != self.time]
        for a, b in sorted(combinations(range(min(len(ranked), 6)), 2), key=sum):
            left, right = (self._smooth(ranked[each]) for each in (a, b))
            added.append(_term("surfaces", left, right))
        room = MOST_PRODUCTS
        for term in added:
            if len(term.pairs) <= min(room, MOST_PRODUCTS / 2):
                shared.append(term)
                room -= len(term.pairs)
        return _design(shared, correlated, own)

    def ranked(self, base: Tensor, effects: Tensor) -> list[int]:
        """Order the source columns by the spread that weights on the basis give them."""

        def spread(source: int) -> float:
            own = [*self.groups[source], *self.cosines.get(source, ())]
            own += self.other_forms.get(source, [])
            return float((base[:, own] @ effects[own]).std(correction=0))

        return sorted(self.groups, key=lambda source: (source != self.time, -spread(source)))

    def _smooth(self, source: int) -> range | list[int]:
        return self.cosines[source][:3] if source in self.cosines else self.groups[source]


def without_curves(design: Design) -> Design:
    """Leave the shared curves out. In a column that rises with time, one can pass for a trend."""
    return design._replace(shared=[term for term in design.shared if term.family != "curves"])


def _design(shared: list[Term], correlated: list[Term], own: list[Term]) -> Design:
    """Drop empty terms, and correlate no more columns than can be afforded."""
    while sum(len(term.pairs) for term in correlated) > MOST_CORRELATED:
        own = [correlated.pop(), *own]
    return Design(*([term for term in terms if term.pairs] for terms in (shared, correlated, own)))


def pairs_of(terms: list[Term], like: Tensor) -> Tensor:
    """Return ``(2, k)``."""
    return (
        like.new_tensor([p for term in terms for p in term.pairs], dtype=torch.long).view(-1, 2).T
    )
