"""Teaching compositionality to CNNs (Stone et al. 2017).

`streams.py` has the paper's equations, `objects.py` chooses the object of each step, and `model.py`
joins them in a Keras model. `swapping.py` is our addition. `photos.py`, `classifier.py` and
`compiling.py` prepare the data, the network, and the optimizer and loss.
"""
