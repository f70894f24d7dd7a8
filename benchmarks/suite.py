"""The tests of `python -m benchmarks`, by name. Those with real occlusion come first."""

from collections.abc import Callable
from functools import partial

from benchmarks import ablation, backgrounds, boxes, classes
from benchmarks.runs import Bench, Tables
from benchmarks.speed import commands, exports, head, many_classes, scaling, teaching_step

Test = Callable[[Bench], Tables]


def _on(backbone: str, **tests: Callable[..., Tables]) -> dict[str, Test]:
    return {f"{name}/{backbone}": partial(test, backbone=backbone) for name, test in tests.items()}


ACCURACY: dict[str, Test] = {
    **_on("dinov2", desk=boxes.desk, cards=boxes.cards, chess=classes.chess),
    **_on("resnet18", chess=classes.chess, desk_crops=classes.desk_crops),
    **_on("resnet18", pedestrians=boxes.pedestrians),
    **_on("dinov2", kitti=boxes.kitti, masks=boxes.masks),
    **_on("resnet18", masks=boxes.masks, vehicles=classes.vehicles),
    **_on("resnet18", grocery=classes.grocery, eth80=classes.eth80),
    **_on("resnet18", waterbirds=backgrounds.waterbirds, tools=backgrounds.tools),
    **_on("dinov2", waterbirds=backgrounds.waterbirds, tools=backgrounds.tools),
    **_on("resnet18", fine_tuned=backgrounds.fine_tuned, no_shortcut=backgrounds.no_shortcut),
}
# These take too long for the two hours of a whole run, and run only when they are named.
ON_REQUEST: dict[str, Test] = {
    **_on("vgg16", fine_tuned=backgrounds.fine_tuned),
    **_on("resnet18", ablation=ablation.report),
    **_on("dinov2", ablation=ablation.report),
}
SPEED: dict[str, Test] = {
    **_on("resnet18", commands=commands.report),
    **_on("dinov2", commands=commands.report),
    "exports": exports.report,
    "head": head.report,
    "many_classes": many_classes.report,
    "more_data": scaling.report,
    "teaching_step": teaching_step.report,
}
