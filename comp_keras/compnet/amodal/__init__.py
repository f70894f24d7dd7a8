"""The box method: from photos with boxes to visible masks, amodal masks and depth order.

`training_crops.py` turns photos into the data of `adapt`, and `segmentation_head.py` learns from
it. `probe_training.py` then learns depth order and hidden shares. `explain.py` has `explain_photo`,
whose steps `pipeline.py` lists.
"""
