"""Converts the layers of whole Keras models. Private.

`_convert.py` decides on a form for each layer, copies the model (`_copy.py`), changes the copy's
layers in place (`_forms.py`), and makes the changes survive saving (`_parents.py`).
"""
