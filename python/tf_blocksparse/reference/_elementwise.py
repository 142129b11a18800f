"""Elementwise programs. core/instruction.h describes them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.reference._common import Tensors, widen

MOST_INSTRUCTIONS = 64
OPERANDS = ("x", "second", "third", "fourth", "fifth", "sixth")
Kind = enum.IntEnum(
    "Kind",
    "INPUT PRODUCT STATE CONSTANT ADD SUBTRACT MULTIPLY MAXIMUM MINIMUM SELECT SIGMOID TANH "
    "DIVIDE NEGATE ABS RELU RELU6 LEAKY_RELU ELU SOFTPLUS GREATER GREATER_EQUAL IF UNLESS "
    "SWAPPED_INPUT",
    start=0,
)
ARITHMETIC: dict[Kind, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    Kind.ADD: tf.add,
    Kind.SUBTRACT: tf.subtract,
    Kind.MULTIPLY: tf.multiply,
    Kind.DIVIDE: tf.divide,
    Kind.MAXIMUM: tf.maximum,
    Kind.MINIMUM: tf.minimum,
    Kind.NEGATE: lambda a, _: -a,
    Kind.ABS: lambda a, _: tf.abs(a),
    Kind.RELU: lambda a, _: tf.nn.relu(a),
    Kind.RELU6: lambda a, _: tf.nn.relu6(a),
    Kind.LEAKY_RELU: lambda a, b: tf.where(a > 0, a, a * b),
    Kind.ELU: lambda a, _: tf.nn.elu(a),
    Kind.SOFTPLUS: lambda a, _: tf.nn.softplus(a),
    Kind.SIGMOID: lambda a, _: tf.sigmoid(a),
    Kind.TANH: lambda a, _: tf.tanh(a),
    Kind.GREATER: lambda a, b: tf.cast(a > b, a.dtype),
    Kind.GREATER_EQUAL: lambda a, b: tf.cast(a >= b, a.dtype),
    Kind.IF: lambda a, b: tf.where(tf.not_equal(a, 0), b, tf.constant(-0.0, b.dtype)),
    Kind.UNLESS: lambda a, b: tf.where(tf.equal(a, 0), b, tf.constant(-0.0, b.dtype)),
}


class Instruction(NamedTuple):
    kind: Kind
    first: int
    second: int = 0


def encode(program: Sequence[Instruction]) -> list[int]:
    """The program as an op's attribute."""
    return [int(number) for instruction in program for number in instruction]


def decode(numbers: Sequence[int]) -> Iterator[Instruction]:
    return map(Instruction, map(Kind, numbers[::3]), numbers[1::3], numbers[2::3])


def elementwise(*, program: Sequence[int], **inputs: tf.Tensor) -> Tensors:
    x = widen(inputs["x"])
    values: list[tf.Tensor] = []
    for kind, first, second in decode(program):
        if kind == Kind.INPUT:
            value = inputs[OPERANDS[first]]
        elif kind == Kind.SWAPPED_INPUT:
            value = tf.concat(tf.split(inputs[OPERANDS[first]], 2, -1)[::-1], -1)
        elif kind == Kind.CONSTANT:
            value = inputs["constants"][first]
        else:
            value = ARITHMETIC[kind](values[first], values[second])
        values.append(tf.cast(value, x.dtype))
    return {"y": tf.broadcast_to(values[-1], tf.shape(x))}
