"""`python -m tf_blocksparse optimize`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

import tensorflow as tf

from tf_blocksparse.graph._fixed import Store
from tf_blocksparse.graph._optimize import Optimized, held_by


def optimize_folder(source: Path, target: Path, quantize: str | None) -> None:
    """Exits with one line if it cannot. The new folder appears whole or not at all."""
    if not tf.saved_model.contains_saved_model(str(source)):
        sys.exit(
            f"{source} is not a SavedModel: a folder with saved_model.pb, as model.export writes"
        )
    if target.exists() or target.is_symlink():
        sys.exit(f"{target} exists already; give a new folder")
    if source.resolve() in target.resolve().parents:
        sys.exit(f"{target} is inside the source; give a folder elsewhere")
    try:
        loaded = tf.saved_model.load(str(source))
    except Exception as error:  # a damaged file raises errors of many kinds
        sys.exit(f"cannot load {source}: {_first_line(error)}")
    if not loaded.signatures:
        sys.exit(f"{source} has no signatures, so there is nothing to optimise")

    store, module, signatures = Store(), tf.Module(), {}
    for name, signature in loaded.signatures.items():
        args, kwargs = signature.structured_input_signature
        fast = Optimized(signature, store, quantize, print)
        signatures[name] = fast.get_concrete_function(*args, **kwargs)
    # Keras's exports also have each endpoint as a method.
    for name in signatures:
        for concrete in getattr(getattr(loaded, name, None), "concrete_functions", [])[:1]:
            args, kwargs = concrete.structured_input_signature
            method = tf.function(Optimized(concrete, store, quantize, None), autograph=False)
            method.get_concrete_function(*args, **kwargs)
            setattr(module, name, method)
    module.held = held_by(list(signatures.values()), loaded)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            whole = Path(folder, "model")
            tf.saved_model.save(module, str(whole), signatures)
            for extra in source.glob("assets.extra"):
                shutil.copytree(extra, whole / extra.name)
            whole.rename(target)
    except (OSError, tf.errors.OpError) as error:
        sys.exit(f"cannot write {target}: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
