"""`optimize`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph import (
    _attention,
    _caches,
    _convolutions,
    _embeddings,
    _experts,
    _heads,
    _norms,
    _packing,
    _products,
    _scores,
    _smoothing,
    _units,
)
from tf_blocksparse.graph._fixed import Store
from tf_blocksparse.graph._ir import Context
from tf_blocksparse.graph._original import Original
from tf_blocksparse.graph._read import read
from tf_blocksparse.graph._write import write
from tf_blocksparse.models._payoff import has_gpu
from tf_blocksparse.ops._arguments import Arguments

Report = Callable[[str], Any] | None

_REWRITES = (
    _caches.simplify,
    _caches.split_loop_state,
    _caches.update_in_place,
    _norms.fuse_norms,
    _scores.unfold_groups,
    _attention.fuse_attention,
    _experts.route_experts,
    _products.find_products,
    _caches.simplify,
    _products.fuse_epilogues,
    _units.remove_dead_units,
    _heads.remove_dead_features,
    _convolutions.sparsify_convolutions,
    _smoothing.smooth,
    _packing.merge_products,
    _embeddings.quantize_embeddings,
    _packing.pack_products,
    _packing.take_turns,
)


def optimize(model: Any, *, quantize: str | None = None, report: Report = print) -> Optimized:
    """A faster function for inference, made by rewriting what `model` traces.

    It is called as `model` is, and traces as `tf.function` does. All traces use the weights as they
    were at the first call, but for variables that `model` itself writes.

    Args:
        model: a Keras model, a function, a `tf.function`, a concrete function or a signature.
        quantize: None, or "int8" for the products' weights and large embeddings.
        report: takes a table of what was fused, packed or left, and why. None is silent.
    """
    arguments = Arguments("optimize")
    arguments.choice("quantize", quantize, (None, "int8"))
    if not callable(model) or isinstance(model, type):
        expected = "a Keras model or a function; of a loaded SavedModel, give a signature"
        raise TypeError(arguments.message("model", expected, type(model).__name__))
    if report is not None and not callable(report):
        raise TypeError(arguments.message("report", "a function, such as print, or None", report))
    return Optimized(model, Store(), quantize, report)


class Optimized:
    """What `optimize` gives."""

    def __init__(self, model: Any, store: Store, quantize: str | None, report: Report) -> None:
        self._original = Original(model)
        self._store, self._quantize, self._report = store, quantize, report
        self._last: Any = None  # the arguments of the latest trace, with specs for tensors
        self._reported: set[str] = set()
        signature = getattr(model, "input_signature", None)
        self._function = tf.function(
            lambda *args, **kwargs: self._trace(args, kwargs), signature, autograph=False
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        """As `tf.function`'s. It holds the packed weights, and nothing of the original."""
        return self._function.get_concrete_function(*args, **kwargs)

    def export(self, path: str | os.PathLike[str], input_signature: Any = None) -> None:
        """Writes a SavedModel with a `serve` endpoint.

        `input_signature` lists a spec for each argument. By default it is that of a functional
        model or a function that has one, or else of the last call, with any batch size.
        """
        args, kwargs = (input_signature, {}) if input_signature is not None else self._signature()
        module = tf.Module()
        module.serve = tf.function(
            lambda *args, **kwargs: self._trace(args, kwargs), autograph=False
        )
        concrete = module.serve.get_concrete_function(*args, **kwargs)
        module.held = held_by([concrete], self._original.owner)
        signatures = dict.fromkeys(("serve", "serving_default"), concrete)
        tf.saved_model.save(module, os.fspath(path), signatures)

    def _signature(self) -> tuple[Any, dict[str, Any]]:
        model = self._original.function
        if declared := getattr(model, "structured_input_signature", None):
            return declared[0], declared[1]
        if self._function.input_signature is not None:
            return self._function.input_signature, {}
        if isinstance(model, keras.Function):
            return [
                tf.nest.map_structure(
                    lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), model.input
                )
            ], {}
        if self._last is None and isinstance(model, keras.Sequential) and hasattr(model, "inputs"):
            return [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in model.inputs], {}
        if self._last is None:
            raise ValueError("export: call it once first, or give an input_signature")

        def any_batch(x: Any) -> Any:
            is_batch = isinstance(x, tf.TensorSpec) and x.shape.rank
            return tf.TensorSpec([None, *x.shape[1:]], x.dtype) if is_batch else x

        args, kwargs = tf.nest.map_structure(any_batch, self._last)
        return args, kwargs

    def _trace(self, args: Any, kwargs: Any) -> Any:
        model, owner = self._original.function, self._original.owner
        tensors, rebuild = _flatten((args, kwargs))
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in tensors]
        outputs: list[Callable[[Any], Any]] = []

        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            args, kwargs = rebuild(tensors)
            results, rebuild_results = _flatten(model(*args, **kwargs))
            outputs[:] = [rebuild_results]
            return results

        with _internals.unwatched(), tf.init_scope():
            original = tf.function(flat).get_concrete_function(*specs)
            self._snapshot(owner)
            graph, live = read(original, self._store)
            context = Context(self._store, self._quantize, has_gpu())
            for rewrite in _REWRITES:
                rewrite(graph, context)
                graph.refresh()
            with tf.variable_creator_scope(_internals.plain_variable):
                self._original.loosen(self._store)
        for variable in original.variables:  # so that `held_by` finds those that stay live
            if id(variable.handle) in self._store.written:
                tf.convert_to_tensor(variable)
        self._last = tf.nest.map_structure(
            lambda x: tf.type_spec_from_value(x) if tf.is_tensor(x) else x, (args, kwargs)
        )
        results = write(graph, self._store, live, *tensors)
        self._tell(owner, context)
        return outputs[0](results)

    def _snapshot(self, owner: Any) -> None:
        """Also of the weights that only a later trace reads."""
        for variable in owner.weights if isinstance(owner, keras.Layer) else ():
            self._store.snapshot(variable.handle, tf.as_dtype(variable.dtype))

    def _tell(self, owner: Any, context: Context) -> None:
        name = getattr(owner, "name", None) or getattr(owner, "__name__", "the function")
        lines = [f"  {count:4}  {text}" for text, count in sorted(context.notes.items())]
        table = "\n".join(
            [f"optimize: {name!r}" + ("" if lines else " has nothing to rewrite"), *lines]
        )
        if self._report and table not in self._reported:
            self._reported.add(table)
            self._report(table)


def _flatten(structure: Any) -> tuple[list[tf.Tensor], Callable[[Any], Any]]:
    """Its tensors, and a function that gives the structure with others in their place."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    places = [index for index, leaf in enumerate(leaves) if tf.is_tensor(leaf)]

    def rebuild(tensors: Any) -> Any:
        new = dict(zip(places, tensors, strict=True))
        items = [new.get(index, leaf) for index, leaf in enumerate(leaves)]
        return tf.nest.pack_sequence_as(structure, items, expand_composites=True)

    return [tf.convert_to_tensor(leaves[index]) for index in places], rebuild


def held_by(functions: list[Any], owner: Any) -> list[Any]:
    """What a SavedModel of these concrete functions must track: variables, tables and assets."""
    # A function also lists the variables that were only read while it was traced.
    captured = {id(handle) for each in functions for handle in each.captured_inputs}
    variables = {id(v): v for each in functions for v in each.variables if id(v.handle) in captured}
    is_trackable = isinstance(owner, tf.Module | keras.Layer) or hasattr(owner, "signatures")
    parts = tf.train.TrackableView(owner).descendants() if is_trackable else []
    resources = [
        part
        for part in parts
        if hasattr(part, "resource_handle") or isinstance(part, tf.saved_model.Asset)
    ]
    return [*variables.values(), *resources]
