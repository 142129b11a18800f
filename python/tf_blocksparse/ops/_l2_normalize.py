"""`l2_normalize` and its gradient."""

from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _l2_normalize as reference
from tf_blocksparse.reference._common import Tensors


@public_op
def l2_normalize(
    weights: Any, layout: BlockLayout | ChannelGroups, gain: Any = None, *, epsilon: float = 1e-12
) -> tf.Tensor:
    """Scales the weights of each output feature to a norm of `gain`, as in weight normalisation.

    The result is `gain * w / sqrt(max(sum(w**2), epsilon))`. The sum covers all the weights of one
    output feature, and all leading axes, such as a convolution's taps.

    Args:
        weights: `[..., *layout.weight_shape]`.
        layout: says which output each weight belongs to.
        gain: one value for each output; by default 1.
        epsilon: the least value of the sum of squares.

    Returns:
        The scaled weights, with the shape and the dtype of `weights`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape does not fit the layout.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> layout = bs.BlockLayout([[1], [1]], block_size=1)
        >>> bs.l2_normalize([[[3.0]], [[4.0]]], layout)[:, 0, 0].numpy()
        array([0.6, 0.8], dtype=float32)
    """
    arguments = Arguments("l2_normalize")
    weights = arguments.data("weights", weights)
    inputs = {"weights": weights, **arguments.parameters(weights, gain=gain)}
    attributes = {
        "layout": arguments.connections(layout),
        "epsilon": arguments.real("epsilon", epsilon),
    }
    return _L2_NORMALIZE(inputs, {"y": weights.dtype}, attributes)["y"]


def _gradient(call: Call) -> Backward:
    inputs, attributes = call.inputs, call.attributes

    def backward(gradients: Tensors) -> Tensors:
        dtypes = {f"d{name}": tensor.dtype for name, tensor in inputs.items()}
        outputs = _L2_NORMALIZE_GRAD({"dy": gradients["y"], **inputs}, dtypes, attributes)
        return {name: outputs[f"d{name}"] for name in inputs}

    return backward


_L2_NORMALIZE = Op("L2Normalize", reference.l2_normalize, _gradient)
_L2_NORMALIZE_GRAD = Op("L2NormalizeGrad", reference.l2_normalize_grad)
