"""Every private name of Keras, keras-hub and TensorFlow that this package relies on.

Each says why no public name serves. tests/package/test_internals.py fails when one moves, and when
another module reaches for one.
"""

# ruff: noqa: F403
from tf_blocksparse._internals.calls import *
from tf_blocksparse._internals.checkpoints import *
from tf_blocksparse._internals.copying import *
from tf_blocksparse._internals.graphs import *
from tf_blocksparse._internals.layers import *
from tf_blocksparse._internals.resizing import *
from tf_blocksparse._internals.training import *
