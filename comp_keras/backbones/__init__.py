"""The networks that our models are built on.

`graph.py` flattens any Keras model into a list of steps. On that list, `features.py` finds feature
maps, `tokens.py` finds a transformer's tokens, `outputs.py` tells logits from probabilities, and
`copying.py` copies the layers that a backbone needs, with a `stand_in.py` for any that cannot be
copied. `preprocessing.py` prepares pixels for it. `stem.py` moves masks through the layers that
augment, resize or crop, and `view.py` finds the part of an image that those leave in view.

`pretrained.py` loads ready-made networks with `hub.py`, `resnet.py` and `dinov2.py`, and
`paper_cnns.py` builds the untrained networks of the teaching paper.
"""
