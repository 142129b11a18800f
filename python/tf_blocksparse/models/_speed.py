def why_dense_is_faster(layer, layout):
    return None
