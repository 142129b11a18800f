"""The bias and activation that are fused into a product."""

from collections.abc import Callable

import tensorflow as tf

from tf_blocksparse._internals import tape_may_record
from tf_blocksparse.ops._autodiff import Call
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _epilogue as reference
from tf_blocksparse.reference._common import Tensors, present

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", "relu6", "hard_swish")

_EPILOGUE_GRAD = Op(
    "EpilogueGrad",
    reference.epilogue_grad,
    row_inputs=lambda names, _: () if "bias" in names else ("dy", "saved"),
)


def keeps_preactivation(activation: str) -> bool:
    """Whether the forward op should also write the activation's input, for its gradient."""
    return activation not in ("none", "relu") and tape_may_record()


def epilogue_backward(
    call: Call, axis: int, recompute: Callable[[], tf.Tensor]
) -> Callable[[Tensors], tuple[tf.Tensor, tf.Tensor | None]]:
    """From the gradients of an op's outputs to those of its bare product and of its bias.

    `recompute` gives the preactivation. It is called if no tape was there to ask for that, as when
    a traced or loaded function is differentiated.
    """
    activation = call.attributes["activation"]
    bias = call.inputs["bias"] if "bias" in call.wanted else None
    kept = call.outputs.get("y" if activation == "relu" else "preactivation")

    def backward(gradients: Tensors) -> tuple[tf.Tensor, tf.Tensor | None]:
        saved = None
        if activation != "none":
            saved = recompute() if kept is None else kept
        if "preactivation" not in gradients:
            return activation_backward(gradients["y"], saved, bias, activation, axis)
        # Only a second derivative reaches the preactivation.
        dz, _ = activation_backward(gradients["y"], saved, None, activation, axis)
        return activation_backward(dz + gradients["preactivation"], None, bias, "none", axis)

    return backward


def activation_backward(
    dy: tf.Tensor, saved: tf.Tensor | None, bias: tf.Tensor | None, activation: str, axis: int
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The gradients of the activation's input and of the bias, which is None if `bias` is.

    `saved` is the activation's input, or for relu its output, or None if there is no activation.
    """
    dtypes = {name: tensor.dtype for name, tensor in present(dz=saved, dbias=bias).items()}
    if not dtypes:
        return dy, None
    inputs = present(dy=dy, saved=saved, bias=bias)
    outputs = _EPILOGUE_GRAD(inputs, dtypes, {"activation": activation, "axis": axis})
    return outputs.get("dz", dy), outputs.get("dbias")
