"""Converts the arguments of a public op. Shapes and ranges are checked once, in core/."""

import numbers
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.reference._common import Tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FLOATS = (tf.float32, tf.float16, tf.bfloat16, tf.float64)


def public_op(function: _Function) -> _Function:
    """Keeps AutoGraph out of a function.

    The wrappers never branch on a tensor's value, so AutoGraph would only slow their tracing.
    """
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


class Arguments:
    """Checks and converts the arguments of one op.

    Each error names the op, the argument, what was expected and what came.
    """

    def __init__(self, op: str) -> None:
        self._op = op

    def message(self, name: str, expected: str, got: object) -> str:
        return f"{self._op}: {name} must be {expected}, got {got}"

    def tensor(self, name: str, value: Any) -> tf.Tensor:
        return self._convert(name, value, None)

    def data(self, name: str, value: Any) -> tf.Tensor:
        """Converts the op's main float input, whose dtype the result has."""
        tensor = self._convert(name, value, None if hasattr(value, "dtype") else tf.float32)
        if tensor.dtype not in _FLOATS:
            expected = "float32, float16, bfloat16 or float64"
            raise TypeError(self.message(name, expected, tensor.dtype.name))
        return tensor

    def like(self, data: tf.Tensor, name: str, value: Any, or_float32: bool = False) -> tf.Tensor:
        """A tensor of the data's dtype, to which lists and NumPy's float64 are converted."""
        return self._convert_beside_data(data.dtype, name, value, data.dtype, or_float32)

    def parameters(self, data: tf.Tensor, **values: Any) -> Tensors:
        """Converts the values that are not None. Beside 16-bit data they may also be float32."""
        dtype = data.dtype
        preferred = dtype if dtype is tf.float64 else tf.float32
        return {
            name: self._convert_beside_data(dtype, name, value, preferred, True)
            for name, value in values.items()
            if value is not None
        }

    def addend(self, name: str, value: Any) -> Any:
        """Refuses a boolean or integer bias. That is probably a mask, and would hide nothing."""
        if value is None or type(value) in (int, float):
            return value
        dtype = (value if hasattr(value, "dtype") else self._convert(name, value, None)).dtype
        dtype = getattr(dtype, "name", str(dtype))  # Keras's is text
        if dtype.startswith(("bool", "int", "uint")):
            got = (
                f"{dtype}. It is added to the scores: for a mask pass "
                "booleans as mask or key_mask, and cast other integers to float"
            )
            raise TypeError(self.message(name, "floating-point", got))
        return value

    def seed(self, value: Any) -> tf.Tensor:
        if value is None:
            raise ValueError(self.message("seed", "two integers when there is dropout", None))
        return self.integers("seed", value, "two integers")

    def rate(self, value: object) -> float:
        """The dropout rate as the op's float32 attribute holds it, which decides the mask."""
        return float(np.float32(self.real("dropout", value)))

    def integers(self, name: str, value: Any, expected: str = "integers") -> tf.Tensor:
        # Asked for int64, TensorFlow would truncate NumPy's floats.
        tensor = self._convert(name, value, None if hasattr(value, "dtype") else tf.int64)
        if not tensor.dtype.is_integer:
            raise TypeError(self.message(name, expected, tensor.dtype.name))
        return tensor if tensor.dtype is tf.int64 else tf.cast(tensor, tf.int64)

    def booleans(self, name: str, value: Any) -> tf.Tensor:
        tensor = self._convert(name, value, None)
        if tensor.dtype is not tf.bool:
            raise TypeError(self.message(name, "boolean", tensor.dtype.name))
        return tensor

    def layout(self, value: object) -> bytes:
        if not isinstance(value, BlockLayout):
            raise TypeError(self.message("layout", "a BlockLayout", type(value).__name__))
        return value._encoded

    def connections(self, value: object) -> bytes:
        if not isinstance(value, (BlockLayout, ChannelGroups)):
            expected = "a BlockLayout or ChannelGroups"
            raise TypeError(self.message("layout", expected, type(value).__name__))
        return value._encoded

    def choice(self, name: str, value: object, choices: Collection[str | None]) -> str:
        if not (value is None or isinstance(value, str)) or value not in choices:
            expected = "one of " + ", ".join(map(repr, choices))
            raise ValueError(self.message(name, expected, repr(value)))
        return value or "none"

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, (bool, np.bool_)):
            raise TypeError(self.message(name, "True or False", repr(value)))
        return bool(value)

    def integer(self, name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
            raise TypeError(self.message(name, "an int", repr(value)))
        if abs(int(value)) >= 2**62:
            raise ValueError(self.message(name, "less than 2**62 in size", value))
        return int(value)

    def real(self, name: str, value: object) -> float:
        if not isinstance(value, (float, numbers.Real)):
            raise TypeError(self.message(name, "a Python number", repr(value)))
        return float(value)

    def _convert_beside_data(
        self, data: tf.DType, name: str, value: Any, preferred: tf.DType, or_float32: bool
    ) -> tf.Tensor:
        """Converts a value that goes with data of the dtype `data`, and refuses any other dtype."""
        # An array of 16-bit or 32-bit floats keeps its dtype, so that a mismatch is reported. NumPy
        # gives bfloat16 the kind "V".
        is_narrow = isinstance(value, np.ndarray) and value.dtype.itemsize <= 4
        keeps_dtype = is_narrow and value.dtype.kind in "fV" and data is not tf.float64
        tensor = self._convert(name, value, None if keeps_dtype else preferred)
        or_float32 = or_float32 and data.size == 2
        if tensor.dtype is not data and not (or_float32 and tensor.dtype is tf.float32):
            expected = f"{data.name}, as the data is" + (", or float32" if or_float32 else "")
            raise TypeError(self.message(name, expected, tensor.dtype.name))
        return tensor

    def _convert(self, name: str, value: Any, preferred: tf.DType | None) -> tf.Tensor:
        # The general conversion of two variables would cost more than the rest of a small call.
        if tf.executing_eagerly():
            if isinstance(value, _internals.EagerTensor):
                return value
            variable = value.value if isinstance(value, keras.Variable) else value
            if (tensor := _internals.read_unrecorded(variable)) is not None:
                return tensor
        try:
            return tf.convert_to_tensor(value, dtype_hint=preferred)
        except (TypeError, ValueError) as error:
            got = f"{type(value).__name__}: {error}"
            raise TypeError(self.message(name, "convertible to a tensor", got)) from None
