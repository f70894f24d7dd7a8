"""CompositionalNets (Kortylewski et al. 2020).

The paper is in `head.py` (the model), `initialize.py` and `clustering.py` (its first weights) and
`losses.py` (its training). `network.py` joins them to a backbone, `model.py` feeds that with data,
and `adapt.py` lists the steps of `adapt`. Our additions are in `auto/`, and the method for photos
with boxes is in `amodal/`.
"""
