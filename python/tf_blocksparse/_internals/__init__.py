"""Every private name of Keras, keras-hub and TensorFlow that this package relies on.

They are kept together so that a new version of those libraries can break only this folder. Each
function or constant says why no public name serves. tests/package/test_internals.py fails when a
private name moves, and when a module outside this folder uses one.
"""

# ruff: noqa: F403
from tf_blocksparse._internals.calls import *
from tf_blocksparse._internals.checkpoints import *
from tf_blocksparse._internals.copying import *
from tf_blocksparse._internals.graphs import *
from tf_blocksparse._internals.layers import *
from tf_blocksparse._internals.resizing import *
from tf_blocksparse._internals.training import *
