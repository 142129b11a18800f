"""`Mask`, and the masks that are made of others.

A mask is a tree of terms. `encode` lowers it to the postfix program that core/mask.h describes,
which is the op's attribute. Pickles name this module, so it keeps its path.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse._cache import BoundedCache
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.layouts._plot import new_axes
from tf_blocksparse.masks._bitmap import Pool, row_chunks
from tf_blocksparse.reference._mask import Kind, Node, Program, check_offset

# The limits of core/mask.h and core/mask_plan.h.
MAX_SIZE, MAX_LENGTH = 1 << 30, 1 << 28
_MAX_STACK, _MAX_TERMS = 6, 128
_ADVICE = "use one Blocks or FromFunction in their place"

_CONFIG_VERSION = 1
KINDS: dict[str, type[Mask]] = {}  # by the class names that configs hold, which may never change


class Postfix(NamedTuple):
    """The program of a mask, or of a part of one."""

    nodes: list[Node]
    depth: int = 1  # the most values that it holds at once


class Mask(abc.ABC):
    """Which keys each query sees. An immutable value; masks combine with `&` and `|`.

    Examples:
        >>> mask = bs.masks.Causal() & (bs.masks.Window(0) | bs.masks.Global(1))
        >>> mask.to_dense(3, 3).astype(int).tolist()
        [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
        >>> bs.masks.Mask.from_config(mask.get_config()) == mask
        True
    """

    _terms = 1  # at most, for any one head
    _positions = 0  # how many query positions its tables cover, or 0 if it has no table

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}.") and not cls.__name__.startswith("_"):
            KINDS[cls.__name__] = cls

    def __and__(self, other: Mask) -> Mask:
        return AllOf.join(self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: Mask) -> Mask:
        return AnyOf.join(self, other) if isinstance(other, Mask) else NotImplemented

    def to_dense(
        self, query_length: int, key_length: int, *, query_offset: int = 0
    ) -> NDArray[np.bool_]:
        """The mask as NumPy booleans, true where a query sees a key.

        Args:
            query_length: how many queries.
            key_length: how many keys.
            query_offset: the position of the first query.

        Returns:
            `[query_length, key_length]`, after an axis of heads if the mask has a `PerHead`.
            With a `Dynamic` in it, `[batch or 1, heads or 1, query_length, key_length]`.

        Raises:
            ValueError: if the mask has a table that is too short for these lengths.
        """
        if self._dynamics:
            return self._dense_with_tensors(query_length, key_length, query_offset)
        rows = integer("query_length", query_length, 0, MAX_LENGTH, "to_dense")
        columns = integer("key_length", key_length, 0, MAX_LENGTH, "to_dense")
        offset = integer("query_offset", query_offset, -MAX_SIZE, MAX_SIZE, "to_dense")
        program = Program.decode(encode(self))
        most_rows, most_columns = program.limits()
        if rows > most_rows or columns > most_columns:
            raise ValueError(
                f"to_dense: the mask covers up to {most_rows} queries and {most_columns} keys, "
                f"got {rows} and {columns}"
            )
        check_offset("to_dense", self._positions, offset, rows)
        dense = np.zeros((max(program.heads, 1), rows, columns), bool)
        with tf.init_scope(), tf.device("/CPU:0"):
            j = tf.range(columns, dtype=tf.int64)
            chunks = row_chunks(rows, columns) if columns else []
            for chunk in chunks:
                i = tf.range(chunk.start, chunk.stop, dtype=tf.int64) + offset
                dense[:, chunk] = program.keeps(i[None], j[None], columns)[0, 0]
        return dense if program.heads else dense[0]

    def _dense_with_tensors(self, queries: int, keys: int, offset: int) -> NDArray[np.bool_]:
        """`to_dense` for a mask that has a `Dynamic` term."""
        raise NotImplementedError

    def plot(
        self, query_length: int, key_length: int | None = None, *, head: int = 0, ax: Any = None
    ) -> Any:
        """Draws one head on the Matplotlib axes `ax`, or on new ones, and returns the axes."""
        dense = self.to_dense(query_length, query_length if key_length is None else key_length)
        dense = dense[0] if self._dynamics else dense
        if dense.ndim > 2:
            dense = dense[integer("head", head, 0, len(dense) - 1, "plot")]
        ax = new_axes("Mask") if ax is None else ax
        ax.set(xlabel="key", ylabel="query")
        if dense.size:
            rows, columns = dense.shape
            ax.imshow(dense, cmap="Greys", vmin=0, vmax=1, extent=(0, columns, rows, 0))
        return ax

    def get_config(self) -> dict[str, Any]:
        """JSON, from which `Mask.from_config` makes an equal mask."""
        return {"version": _CONFIG_VERSION, "kind": type(self).__name__, **self._fields()}

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> Mask:
        """The mask whose `get_config` gave `config`."""
        if not isinstance(config, Mapping):
            raise TypeError(f"Mask: config must be a dict, got {type(config).__name__}")
        fields = dict(config)
        try:
            version, kind = fields.pop("version"), fields.pop("kind")
            if version != _CONFIG_VERSION or kind not in KINDS:
                raise ValueError(
                    f"Mask: the config holds a {kind!r} of format version {version!r}, which this "
                    "release cannot read; upgrade tf-blocksparse"
                )
            return KINDS[kind]._from_fields(**fields)
        except KeyError as error:
            raise ValueError(f"Mask: the config lacks {error}") from None
        except (TypeError, RecursionError) as error:
            raise ValueError(f"Mask: the config is damaged: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask.from_config, (self.get_config(),)

    @property
    def _heads(self) -> int:
        """How many heads it is for, or 0 for any number."""
        return 0

    @property
    def _dynamics(self) -> tuple[Mask, ...]:
        """Its `Dynamic` terms, each once."""
        return ()

    def _replaced(self, replace: Callable[[Any], Mask]) -> Mask:
        """The same mask, with `replace(term)` in the place of each `Dynamic` term."""
        return self

    def _for_head(self, head: int) -> Mask:
        """The mask that one head sees, which has no `PerHead` in it."""
        return self

    @abc.abstractmethod
    def _lower(self, pool: Pool) -> Postfix:
        """The program of a mask that has no `PerHead`. Its tables are added to `pool`."""

    def _fields(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def _from_fields(cls, **fields: Any) -> Mask:
        return cls(**fields)

    def _settle(self, name: str, low: float, high: float = MAX_SIZE) -> None:
        """Checks an integer field while the mask is being made."""
        vars(self)[name] = integer(name, getattr(self, name), low, high, type(self).__name__)


def _encode(mask: Mask) -> bytes:
    """The op's attribute."""
    pool = Pool()
    programs = [mask._for_head(head)._lower(pool) for head in range(max(mask._heads, 1))]
    if (depth := max(program.depth for program in programs)) > _MAX_STACK:
        raise ValueError(f"Mask: it may need {_MAX_STACK} terms at once, got {depth}; {_ADVICE}")
    return Program(mask._heads, [program.nodes for program in programs], pool.words()).encode()


# Cached by value, because callers often write the mask out anew in each call. An entry counts twice
# its encoding's size, since the mask that is its key holds the same tables.
encode = BoundedCache(_encode, lambda _, encoded: 2 * len(encoded))


@dataclasses.dataclass(frozen=True, repr=False)
class _Compound(Mask):
    masks: Sequence[Mask]

    def __post_init__(self) -> None:
        label = type(self).__name__
        masks = tuple(self.masks) if np.iterable(self.masks) else None
        if masks is None or not all(isinstance(mask, Mask) for mask in masks):
            raise TypeError(f"{label}: masks must be a list of bs.masks values, got {self.masks!r}")
        if not masks:
            raise ValueError(f"{label}: masks must hold at least one mask, got none")
        positions = min((mask._positions for mask in masks if mask._positions), default=0)
        vars(self).update(masks=masks, _positions=positions)
        if len(counts := {mask._heads for mask in (self, *masks)} - {0}) > 1:
            raise ValueError(
                f"PerHead: masks that combine must be for as many heads, got {sorted(counts)}"
            )

    @functools.cached_property
    def _dynamics(self) -> tuple[Mask, ...]:
        return tuple(dict.fromkeys(term for mask in self.masks for term in mask._dynamics))

    def _dense_with_tensors(self, queries: int, keys: int, offset: int) -> NDArray[np.bool_]:
        dense = [mask.to_dense(queries, keys, query_offset=offset) for mask in self.masks]
        parts = np.broadcast_arrays(*(np.array(part, ndmin=4) for part in dense))
        if isinstance(self, PerHead):
            heads = [part[:, head % part.shape[1]] for head, part in enumerate(parts)]
            return np.stack(heads, 1)
        return np.array(np.all(parts, 0) if isinstance(self, AllOf) else np.any(parts, 0))

    def _replaced(self, replace: Callable[[Any], Mask]) -> Mask:
        return type(self)([mask._replaced(replace) for mask in self.masks])

    def _fields(self) -> dict[str, Any]:
        return {"masks": [mask.get_config() for mask in self.masks]}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Mask:
        return cls([Mask.from_config(config) for config in fields["masks"]])


class PerHead(_Compound):
    """Gives each query head a mask of its own.

    Args:
        masks: one for each query head, in order.

    Raises:
        ValueError: if the list is empty.

    Examples:
        >>> bs.masks.PerHead([bs.masks.Causal(), bs.masks.Window(0)]).to_dense(3, 3).shape
        (2, 3, 3)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        masks = tuple(mask._for_head(head) for head, mask in enumerate(self.masks))
        vars(self).update(masks=masks, _terms=max(mask._terms for mask in masks))

    @property
    def _heads(self) -> int:
        return len(self.masks)

    def _for_head(self, head: int) -> Mask:
        return self.masks[head]

    def _lower(self, pool: Pool) -> Postfix:
        raise AssertionError("each head is lowered by itself")

    def __repr__(self) -> str:
        return f"PerHead({list(self.masks)})"


class _Combination(_Compound):
    _OPERATOR: ClassVar[Kind]

    def __post_init__(self) -> None:
        super().__post_init__()
        # Refused here, because an expression that uses itself twice doubles with each line.
        vars(self)["_terms"] = terms = sum(mask._terms for mask in self.masks)
        if terms > _MAX_TERMS:
            raise ValueError(f"Mask: it may have {_MAX_TERMS} terms, got {terms}; {_ADVICE}")

    @classmethod
    def join(cls, *masks: Mask) -> Mask:
        """Combines masks. A chain of one operator stays flat, and holds each term once."""
        chains = [mask.masks if isinstance(mask, cls) else [mask] for mask in masks]
        terms = list(dict.fromkeys(term for chain in chains for term in chain))
        return cls(terms) if len(terms) > 1 else terms[0]

    @property
    def _heads(self) -> int:
        return max(mask._heads for mask in self.masks)

    def _for_head(self, head: int) -> Mask:
        return self.join(*(mask._for_head(head) for mask in self.masks)) if self._heads else self

    def _lower(self, pool: Pool) -> Postfix:
        # The deepest operand runs first, while the stack is still empty.
        operands = [mask._lower(pool) for mask in self.masks]
        deepest, *others = sorted(operands, key=lambda operand: -operand.depth)
        nodes, depth = deepest
        for other in others:
            nodes = [*nodes, *other.nodes, Node(self._OPERATOR)]
            depth = max(depth, other.depth + 1)
        return Postfix(nodes, depth)

    def __repr__(self) -> str:
        terms = [f"({m})" if isinstance(m, _Combination) else repr(m) for m in self.masks]
        return (" & " if self._OPERATOR == Kind.AND else " | ").join(terms)


class AllOf(_Combination):
    """What `&` gives."""

    _OPERATOR = Kind.AND

    def _lower(self, pool: Pool) -> Postfix:
        nodes, depth = super()._lower(pool)
        # If no query sees a later key, random blocks are drawn among the earlier ones too. The
        # result then does not depend on the length of a key-value cache.
        _, furthest_ahead = Program(0, [nodes], np.zeros(0, np.int32)).band()
        if furthest_ahead <= 0:
            nodes = [
                node._replace(kind=Kind.RANDOM_EARLIER)
                if node.kind == Kind.RANDOM_UNPADDED
                else node
                for node in nodes
            ]
        return Postfix(nodes, depth)


class AnyOf(_Combination):
    """What `|` gives."""

    _OPERATOR = Kind.OR
