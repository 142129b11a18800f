"""What `prune` needs to know of a Keras model, and of any other kind of model.

Both kinds of subject have the same members: the data in `batches`, a way to `call` the model, its
`weights`, and `pruned`, which makes the result from the changed weights.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.graph import _batches, _trial
from tf_blocksparse.graph._calls import Call, Declared, infer, leaves_by_path, output_name
from tf_blocksparse.graph._optimize import Reweighted, title_of
from tf_blocksparse.graph._snapshots import Snapshots
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph
from tf_blocksparse.graph.rules.weights import NewWeights, weights_in
from tf_blocksparse.models._copy import copy_model
from tf_blocksparse.models._forms import Form, change, form
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._parents import mark_parents
from tf_blocksparse.pruning._weights import Weight

BATCH = 32  # examples, where the data does not come in batches

Arrays = list[NDArray[Any]]  # the model's inputs, flattened, with a batch axis
Outputs = dict[str, tf.Tensor]


def _by_name(results: Any) -> Outputs:
    """In a fixed order, which a loaded signature's dict does not have from process to process."""
    leaves = [(path, y) for path, y in leaves_by_path(results) if tf.is_tensor(y)]
    leaves.sort(key=lambda leaf: [(isinstance(key, str), key) for key in leaf[0]])
    return {output_name(path or (0,)): y for path, y in leaves}


def check_dense(tensors: list[Any]) -> None:
    if any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in tensors):
        raise TypeError("prune: `data` is ragged or sparse; pad it to dense tensors")


class KerasSubject:
    """A Keras 3 model. The result is a copy of it."""

    def __init__(self, model: keras.Model, data: Any) -> None:
        if not model.built:
            raise ValueError(f"prune: '{model.name}' is not built, so it has no weights to prune")
        self.model, self.title = model, repr(model.name)
        self.batches, self.fixed_batch = _batches.batches_of(model, data), None
        self._copy = copy_model(model)  # now, since some models cannot be copied

    def call(self, model: Any, batch: Any) -> Outputs:
        return _by_name(model.predict_step((batch,)))

    def weights(self, graph: Graph, snapshots: Snapshots) -> dict[Hashable, Weight]:
        """The model's weights, by `Constant.variable`."""
        snapshots.take_weights_of(self.model)
        found = {}
        for layer, path in reversed(walk(self.model).items()):
            for variable in _internals.own_weights(layer):
                if constant := snapshots.taken(id(variable.handle)):
                    is_kernel = variable.name.startswith("kernel")
                    name = path if is_kernel else f"{path}/{variable.name}"
                    found[constant.variable] = Weight(name, constant, layer)
        return found

    def unseen_widths(self, seen: set[Hashable]) -> set[int]:
        """The sizes in the weights of the layers that inference never calls.

        Another method may call those layers, or training may.
        """
        widths = set()
        for weights in map(_internals.own_weights, walk(self.model)):
            if not any(id(weight.handle) in seen for weight in weights):
                widths |= {size for weight in weights for size in weight.shape}
        return widths

    def pruned(self, weights: dict[Hashable, Weight]) -> Any:
        for layer, copy in zip(walk(self.model), walk(self._copy), strict=True):
            pairs = zip(*map(_internals.own_weights, (layer, copy)), strict=True)
            changes = [(new, weights.get(id(old.handle))) for old, new in pairs]
            for variable, weight in changes:
                if weight is None or weight.changed is None:
                    continue
                # The mask of an earlier `sparsify` would zero units that have moved.
                if form(copy).name == "masked" and variable is copy.kernel:
                    change(copy, Form("stock"))
                variable.assign(weight.changed)
        mark_parents(self._copy)
        return self._copy


class FunctionSubject:
    """Any other model. The result is a function.

    Its weights are known by their values, since some of them may be constants.
    """

    def __init__(self, model: Any, data: Any) -> None:
        self.model, self.title = model, title_of(model)
        declared = Declared.of(model)
        calls = [Call.of(declared, *each) for each in _trial.arguments_of(model, data, "prune")]
        self._call = calls[0].without_values()
        # A batch is a dict. The numbers keep the inputs in order, and the paths show any mask.
        self._names = [
            f"{index:04} {'/'.join(map(str, path))}"
            for index, path in enumerate(self._paths(calls[0]))
        ]
        specs = tf.nest.flatten([declared.args, declared.kwargs]) if declared.is_signature else []
        sizes = map(_batch_of, specs)
        self.fixed_batch = max(filter(None, sizes), default=None)
        self.batches = [part for call in calls for part in self._in_batches(call)]
        self._new = NewWeights(seen=frozenset())

    @staticmethod
    def _paths(call: Call) -> list[Any]:
        """The path of each of the call's tensors, in their order."""
        paths = {id(leaf): path for path, leaf in leaves_by_path(call.structure)}
        return [paths.get(id(x), ()) for x in call.inputs]

    def _in_batches(self, call: Call) -> list[dict[str, Any]]:
        values = [x.value for x in call.inputs]
        check_dense(values)
        counts = {x.shape[0] if x.shape.rank else None for x in values}
        if len(values) != len(self._names) or len(counts) != 1 or None in counts:
            shapes = [tuple(x.shape) for x in values]
            raise ValueError(
                f"prune: each input must have the examples on its first axis, got shapes {shapes}. "
                "Bind any other input in a function of your own."
            )
        size, arrays = self.fixed_batch or BATCH, [np.asarray(x.numpy()) for x in values]
        return [
            {name: x[start : start + size] for name, x in zip(self._names, arrays, strict=True)}
            for start in range(0, len(arrays[0]), size)
        ]

    def call(self, model: Any, batch: Any) -> Outputs:
        args, kwargs = self._call.with_inputs([batch[name] for name in self._names])
        return _by_name(infer(model, args, kwargs))

    def weights(self, graph: Graph, snapshots: Snapshots) -> dict[Hashable, Weight]:
        """The graph's weights. This also changes the graph, so that each is known by its values."""
        constants, self._new = weights_in(graph)
        return {
            constant.variable: Weight(constant.name.removesuffix("/kernel"), constant)
            for constant in constants
        }

    def unseen_widths(self, seen: set[Hashable]) -> set[int]:
        """No widths need protecting, since the result refuses a call that reads other weights."""
        return set()

    def pruned(self, weights: dict[Hashable, Weight]) -> Reweighted:
        self._new.by_key = {
            key: Constant.of(weight.changed, name=weight.original.name)
            for key, weight in weights.items()
            if weight.changed is not None
        }
        result = Reweighted(self.model, self._new)
        self.call(result, self.batches[0])  # which reads the weights as they are now
        return result


def _batch_of(spec: Any) -> int | None:
    return spec.shape[0] if isinstance(spec, tf.TensorSpec) and spec.shape.rank else None


Subject = KerasSubject | FunctionSubject
