"""An op of core/ as Python calls it."""

from collections.abc import Callable

import tensorflow as tf

from tf_blocksparse import _internals, _native
from tf_blocksparse.ops import _autodiff, _vectorize
from tf_blocksparse.ops._portable import is_portable
from tf_blocksparse.ops._signature import Attributes, DTypes, Signature
from tf_blocksparse.reference._common import Tensors


class Op:
    """One native op. Making it registers its gradient and its converter for `vectorized_map`.

    `reference` is its plain-TensorFlow form, which also gives the gradient unless `gradient` does.
    `row_inputs` and `fixed_rank` are explained in `_vectorize.py`.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensors],
        gradient: _autodiff.Gradient | None = None,
        row_inputs: _vectorize.RowInputs | None = None,
        fixed_rank: bool = False,
    ) -> None:
        self._name = name
        self._signature = Signature(name)
        self._reference = reference
        self._gradient = gradient or _autodiff.through_reference(reference)
        _autodiff.register_gradient(self._signature, self._gradient)
        _vectorize.register_converter(self._signature, row_inputs, fixed_rank)

    def __call__(self, inputs: Tensors, dtypes: DTypes, attributes: Attributes) -> Tensors:
        """Runs the op. `inputs` starts with the data, and `dtypes` names each of its outputs."""
        attributes = {**self._signature.defaults, **attributes}
        if _uses_reference(next(iter(inputs.values()))):
            self._check(inputs, attributes)
            outputs = self._reference(**inputs, **attributes)
            return {name: tf.cast(outputs[name], dtype) for name, dtype in dtypes.items()}
        recording = _internals.tape_may_record()
        # Forward-mode differentiation needs TensorFlow's own record of the call. With the record
        # that this package makes, it would stop the inner tapes.
        if not tf.executing_eagerly() or (
            recording and _internals.has_tangents(list(inputs.values()))
        ):
            return self._signature.run(inputs, dtypes, attributes)
        outputs = self._signature.run_unrecorded(inputs, dtypes, attributes)
        if recording:
            _autodiff.record_eager_call(self._gradient, inputs, outputs, attributes)
        return outputs

    def _check(self, inputs: Tensors, attributes: Attributes) -> None:
        """Applies the native op's checks, for which float32 stands in for float64."""
        if any(tensor.shape.rank is None for tensor in inputs.values()):
            return
        specs = {
            name: (
                "float32" if tensor.dtype == tf.float64 else tensor.dtype.name,
                [-1 if size is None else size for size in tensor.shape],
            )
            for name, tensor in inputs.items()
        }
        _native.Call(self._name, dict(attributes), specs)


def _uses_reference(data: tf.Tensor) -> bool:
    """The one place that chooses between the native kernels and plain TensorFlow."""
    return data.dtype is tf.float64 or is_portable()
