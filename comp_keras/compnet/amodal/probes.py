"""Two linear probes on a photo's crops: which object is in front, and how much of each is hidden.

Where two objects touch, the features on both sides tell whose outline that is. The order probe adds
up a linear score over those cells, in both objects' crops. The share probe is a linear regression
on the mean features of an object, of its rim and of its surroundings, and on how its neighbours
cover it. `probe_training.py` fits both on heaps of the user's own objects.

The hidden share joins that probe's answer with how much of the class's typical shape is missing.
It is then anchored, so that objects which stand free in the training photos read as whole.
"""

import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.grid import GRID, IN_BOX, cells_of
from comp_keras.compnet.amodal.overlaps import Neighbours, for_each, greatest, perspective
from comp_keras.compnet.base_layers import Addition, is_set
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import unit_length

# Saved models depend on these. They were chosen with DINOv2-S on the training photos of a desk
# (LINEMOD-Occluded) and of PASCAL VOC.
_CONTACT_DECAY, _CONTACT_REACH = 0.5, 4  # A cell counts half as much for each step from a mask.
_CONSTANT = 0.3  # The order probe appends this to each cell's features, and so gets a bias.
_LOWER_STEP = 0.15  # The fraction of two boxes' height at which one is clearly lower.
_FULL_CONTACT = 1.0  # Objects that touch along fewer cells than this get an order nearer to 0.5.
_MOST_LOG_ODDS = 3.0  # Limits the order probe, which errs on some real pairs however sure it is.
_MOST_HIDDEN = 0.95  # An object with a box shows at least a little of itself.
# These were chosen on the training frames of a street (MOT16), with ResNet-18 and DINOv2-S.
_WHOLE_SHARE = 0.03  # What a share at the anchor becomes. Lower ones keep their order.
UNANCHORED_SHARE = 0.5  # Shares from this one up are left as they are.
_SURELY_COVERED = 0.03  # So is that of an object with this much of its shape behind another.
NUM_MEASURES = 6  # The numbers that the share probe takes besides the mean features.


class SceneProbes(Addition):
    """Holds the weights of the order probe and of the share probe.

    Args:
        num_classes: The model's number of classes.
        depth: The channels of all feature layers together.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__(name="probes")
        self.flag = self.add_table("fitted")
        # One column for an object's own cells, and one for its neighbour's.
        self.order_kernel = self.add_table("order_kernel", (depth + 1, 2))
        self.ground_weight = self.add_table("ground_weight")  # How far lower means nearer.
        self.class_directions = self.add_table("class_directions", (num_classes, depth))
        inputs = 3 * depth + NUM_MEASURES + num_classes
        self.share_kernel = self.add_table("share_kernel", (inputs,))
        self.share_bias = self.add_table("share_bias")
        self.shape_weight = self.add_table("shape_weight")  # How far the missing shape counts.
        self.anchor = self.add_table("anchor")  # Most whole objects get a lower share than this.
        self.built = True

    @property
    def switch(self) -> int:
        return is_set(self.flag)

    @property
    def fitted(self) -> bool:
        return bool(self.switch)

    def cell_scores(self, cells: Tensor) -> Tensor:
        """Map (B, cells, depth) features to (B, cells, 2) votes for the object being in front."""
        return tf.einsum("bpd,dk->bpk", with_constant(cells), self.order_kernel.value)

    def depth_order(
        self, visible: Tensor, scores: Tensor, boxes: Tensor, class_id: Tensor
    ) -> Tensor:
        """Return the (N, N) probabilities that object i is in front of object j."""
        log_odds, touch = order_evidence(visible, scores, boxes)
        layout = self.ground_weight * lowness(boxes) + perspective(boxes, class_id)
        return tf.sigmoid(_MOST_LOG_ODDS * tf.tanh(log_odds / _MOST_LOG_ODDS) + touch * layout)

    def share_inputs(
        self, cells: Tensor, visible: Tensor, ahead: Tensor, class_id: Tensor
    ) -> Tensor:
        """Return the share probe's (B, inputs) rows.

        Args:
            cells: (B, cells, depth) features.
            visible: (B, S, S) visible masks.
            ahead: (B, cells), as from `neighbours_ahead`.
            class_id: (B,) class numbers.
        """
        own = cells_of(visible)
        rim, ring = own * _spread(1 - own, 0.5, 1), _spread(own, 0.6, 2) * (1 - own)
        means = [unit_length(tf.einsum("bp,bpd->bd", x, cells)) for x in (own, rim, ring)]

        def total(values: Tensor) -> Tensor:
            return tf.reduce_sum(values, axis=1)

        bordered, in_box = total(ring * ahead) / (total(ring) + 1e-3), total(ahead * IN_BOX)
        measures = [
            bordered,
            tf.sqrt(bordered),
            in_box / (total(own) + in_box + 1e-3),
            (total(ahead) - in_box) / np.sum(1 - IN_BOX),
            3 * total(means[0] * tf.gather(self.class_directions.value, class_id)),
            2 * total(own) / np.sum(IN_BOX),
        ]
        classes = tf.one_hot(class_id, self.class_directions.shape[0])
        return tf.concat([*means, tf.stack(measures, axis=1), classes], axis=1)

    def hidden_share(self, inputs: Tensor, by_shape: Tensor, covered: Tensor) -> Tensor:
        """Return the (B,) fraction of each whole object that cannot be seen.

        Args:
            inputs: As from `share_inputs`.
            by_shape: (B,), the hidden share by the classes' typical shapes alone.
            covered: (B,), the fraction of each usual shape that lies behind a neighbour.
        """
        probed = tf.linalg.matvec(inputs, self.share_kernel.value) + self.share_bias
        probed = tf.clip_by_value(probed, 0, _MOST_HIDDEN)
        shares = tf.minimum(probed + self.shape_weight * by_shape * (1 - probed), _MOST_HIDDEN)
        anchor, top = tf.identity(self.anchor.value), UNANCHORED_SHARE
        low = tf.minimum(anchor, _WHOLE_SHARE)
        anchored = low * tf.minimum(tf.math.divide_no_nan(shares, anchor), 1)
        anchored += (top - low) * tf.clip_by_value((shares - anchor) / (top - anchor), 0, 1)
        anchored += tf.nn.relu(shares - top)
        return anchored + (shares - anchored) * tf.minimum(covered / _SURELY_COVERED, 1)


def with_constant(cells: Tensor) -> Tensor:
    return tf.pad(cells, [[0, 0], [0, 0], [0, 1]], constant_values=_CONSTANT)


def contact_weights(near: Neighbours, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Find where an object touches each of the K neighbours in its crop.

    Returns (K, cells, 2) weights, for its own cells and for the neighbour's, which each sum to at
    most 1. Also returns (K,) how many of its own cells touch.
    """
    own = cells_of(visible[near.row][None])
    theirs = tf.reshape(near.view(visible, GRID), (-1, GRID * GRID))
    close = [_spread(mask, _CONTACT_DECAY, _CONTACT_REACH) for mask in (theirs, own)]
    weights = tf.stack([own * close[0], theirs * close[1]], axis=-1)
    totals = tf.reduce_sum(weights, axis=1, keepdims=True)
    return weights / (totals + 1), totals[:, 0, 0]


def order_evidence(visible: Tensor, scores: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probe's (N, N) log odds that i is in front of j, and how surely the two touch."""

    def vote(near: Neighbours) -> tuple[Tensor, Tensor]:
        weights, contact = contact_weights(near, visible)
        votes = tf.reduce_sum(weights * scores[near.row], axis=(1, 2))
        return near.scatter(votes), near.scatter(contact)

    votes, contact = for_each(boxes, vote, (tf.TensorSpec((None,)),) * 2, in_crop=True)
    touch = tf.tanh((contact + tf.transpose(contact)) / (2 * _FULL_CONTACT))
    return touch * (votes - tf.transpose(votes)), touch


def lowness(boxes: Tensor) -> Tensor:
    """Return (N, N) values from -1 to 1, which are positive where box i ends below box j."""
    bottoms, heights = boxes[:, 3, None], boxes[:, 3, None] - boxes[:, 1, None]
    step = _LOWER_STEP * (heights + tf.transpose(heights)) / 2
    return tf.tanh((bottoms - tf.transpose(bottoms)) / step)


def neighbours_ahead(visible: Tensor, in_front: Tensor, boxes: Tensor) -> Tensor:
    """Return (N, cells): where each crop shows a neighbour that is in front of its object."""

    def ahead(near: Neighbours) -> Tensor:
        certainty = 2 * tf.gather(in_front[:, near.row], near.rows) - 1
        return tf.reshape(greatest(certainty[:, None, None] * near.view(visible, GRID)), [-1])

    return for_each(boxes, ahead, tf.TensorSpec((GRID * GRID,)), in_crop=True)


def _spread(masks: Tensor, decay: float, steps: int) -> Tensor:
    """Grow (B, cells) masks by some cells. Each step multiplies the values by `decay`."""
    grids = tf.reshape(masks, (-1, GRID, GRID, 1))
    for _ in range(steps):
        grids = tf.maximum(grids, decay * tf.nn.max_pool2d(grids, 3, 1, "SAME"))
    return tf.reshape(grids, (-1, GRID * GRID))
