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
    """`gain * w / sqrt(max(sum(w**2), epsilon))` for each output feature.

    `weights` is `[..., *layout.weight_shape]`, and the sum covers all the weights of a feature and
    all leading axes, such as a convolution's taps. `gain` is `[outputs]`.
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
