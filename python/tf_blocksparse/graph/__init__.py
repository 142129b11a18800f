"""`optimize`: a small compiler that rewrites a traced graph for inference.

`_optimize.py` is the entry point. `_traces.py` traces the model for each kind of call, and
`_pipeline.py` lists the passes that rewrite each trace. The graph is in `ir/`, the rewrites are in
`rules/`, and `lowering/` chooses the ops. `saved_model/` runs the same passes on a SavedModel.
"""
