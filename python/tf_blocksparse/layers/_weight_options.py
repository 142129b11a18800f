"""Keras's `<weight>_initializer`, `_regularizer` and `_constraint` arguments, handled once."""

from __future__ import annotations

from typing import Any

import keras

_KINDS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def require_tensorflow(layer: Any) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{type(layer).__name__} needs Keras's TensorFlow backend, got "
            f"{keras.backend.backend()}; set KERAS_BACKEND=tensorflow"
        )


class WeightOptions(keras.layers.Layer):  # type: ignore[misc]
    """Takes the three arguments for each of `weight_names`; an initialiser defaults to zeros."""

    def __init__(self, weight_names: tuple[str, ...], **kwargs: Any) -> None:
        options = {
            f"{name}_{kind}": module.get(
                kwargs.pop(f"{name}_{kind}", "zeros" if kind == "initializer" else None)
            )
            for name in weight_names
            for kind, module in _KINDS.items()
        }
        super().__init__(**kwargs)
        require_tensorflow(self)
        self._option_names = " ".join(options)  # Keras and checkpoints would track a list
        for option, value in options.items():
            setattr(self, option, value)

    def _add(self, name: str, shape: tuple[int, ...], **overrides: Any) -> Any:
        options = {kind: getattr(self, f"{name}_{kind}") for kind in _KINDS}
        return self.add_weight(name=name, shape=shape, **{**options, **overrides})

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        for option in self._option_names.split():
            config[option] = keras.saving.serialize_keras_object(getattr(self, option))
        return config
