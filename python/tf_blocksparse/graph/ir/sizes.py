"""Sizes as symbols, so that two unknown sizes can be known to be equal.

A `Size` is an integer, or an `Unknown` such as `64 * batch * length`. Equal symbols prove equal
sizes. Different symbols prove nothing.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_blocksparse.graph.ir.graph import Value


@dataclasses.dataclass(frozen=True)
class AxisOf:
    """The size of one axis of a value, where nothing else is known about it."""

    value: Value
    axis: int


@dataclasses.dataclass(frozen=True)
class Broadcast:
    """The size that these broadcast to."""

    parts: frozenset[Size]


@dataclasses.dataclass(frozen=True)
class Sum:
    """The sum of these sizes, as after a concatenation."""

    parts: tuple[Size, ...]


Symbol = AxisOf | Broadcast | Sum


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A positive integer times a product of symbols."""

    factor: int
    powers: frozenset[tuple[Symbol, int]]

    def __repr__(self) -> str:
        names = [f"s{hash(symbol) % 997}" for symbol, power in self.powers for _ in range(power)]
        return "*".join([str(self.factor), *sorted(names)]).removeprefix("1*")


Size = int | Unknown
Shape = tuple[Size, ...]


def of_symbol(symbol: Symbol) -> Unknown:
    return Unknown(1, frozenset({(symbol, 1)}))


def lone_symbol(size: Size) -> Symbol | None:
    """The size's symbol, if it is just one symbol, with no factor and no power."""
    symbol = None if isinstance(size, int) else next(iter(size.powers))[0]
    return symbol if symbol and size == of_symbol(symbol) else None


def _factorise(size: Size) -> tuple[int, collections.Counter[Symbol]]:
    if isinstance(size, int):
        return size, collections.Counter()
    return size.factor, collections.Counter(dict(size.powers))


def _combine(factor: int, powers: collections.Counter[Symbol]) -> Size:
    return Unknown(factor, frozenset(powers.items())) if factor and powers else factor


def product(sizes: Iterable[Size]) -> Size:
    factor, powers = _factorise(1)
    for size in sizes:
        own_factor, own_powers = _factorise(size)
        factor, powers = factor * own_factor, powers + own_powers
    return _combine(factor, powers)


def divide(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is a whole number whatever the symbols stand for."""
    (factor, powers), (by_factor, by_powers) = _factorise(dividend), _factorise(divisor)
    if by_factor == 0 or factor % by_factor or by_powers - powers:
        return None
    return _combine(factor // by_factor, powers - by_powers)


def total(sizes: Iterable[Size]) -> Size:
    sizes = [size for size in sizes if size != 0]
    unknown = [size for size in sizes if isinstance(size, Unknown)]
    known = sum(size for size in sizes if isinstance(size, int))
    if not unknown:
        return known
    if len(set(sizes)) == 1:
        return product([len(sizes), sizes[0]])
    return of_symbol(Sum((*unknown, known)))


def broadcast(sizes: Iterable[Size]) -> Size:
    """The size that these broadcast to, given that they do."""
    parts: set[Size] = set()
    for size in sizes:
        if isinstance(size, int):
            if size != 1:
                return size
        else:
            parts |= _broadcast_parts(size)
    if len(parts) > 1:
        return of_symbol(Broadcast(frozenset(parts)))
    return parts.pop() if parts else 1


def _broadcast_parts(size: Unknown) -> frozenset[Size]:
    symbol = lone_symbol(size)
    return symbol.parts if isinstance(symbol, Broadcast) else frozenset({size})


def covers(size: Size, other: Size) -> bool:
    """Whether it is proved that `other` broadcasts to `size`."""
    return broadcast([size, other]) == size


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(map(broadcast, zip(*padded, strict=True)))


def static(shape: Shape | None) -> list[int | None] | None:
    """The shape as TensorFlow writes it, with None for each unknown size."""
    if shape is None:
        return None
    return [size if isinstance(size, int) else None for size in shape]


def origins(size: Size) -> Iterator[AxisOf]:
    """Yields the axes of values that the size is computed from."""
    for symbol in _factorise(size)[1]:
        if isinstance(symbol, AxisOf):
            yield symbol
        else:
            for part in symbol.parts:
                yield from origins(part)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Evaluates sizes with these functions: as symbols, or as tensors when the graph runs."""

    axis: Callable[[AxisOf], Any]
    product: Callable[[list[Any]], Any] = product
    total: Callable[[list[Any]], Any] = total
    broadcast: Callable[[list[Any]], Any] = broadcast

    def evaluate(self, size: Size) -> Any:
        factor, powers = _factorise(size)
        factors = [self._symbol(symbol) for symbol in powers.elements()]
        return self.product(factors if factor == 1 and factors else [factor, *factors])

    def _symbol(self, symbol: Symbol) -> Any:
        if isinstance(symbol, AxisOf):
            return self.axis(symbol)
        combine = self.total if isinstance(symbol, Sum) else self.broadcast
        return combine([self.evaluate(part) for part in symbol.parts])
