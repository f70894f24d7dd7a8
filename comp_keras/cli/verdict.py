"""The last lines of `comp-keras train`: `model.validation` in plain words."""

from typing import Any

from comp_keras.compnet.model import CompositionalNet

# These were set by hand.
_FEWEST_IMAGES = 30  # With fewer held-out images, no winner is named.
_WIDEST_TIE = 0.05  # A lead that is less certain than this does not show that the two are equal.
_WEAKEST_CLASSES = 3
_MOST_NAMED = 10


def verdict(model: CompositionalNet) -> str:
    """Leave out the figure under painted occluders, which flatters a model that trained on some."""
    validation = model.validation
    if model.num_classes == 1:
        return "With one class there is no accuracy to measure."
    if validation is None:
        return "No images were held out. `comp-keras evaluate` measures the accuracy on new ones."
    lines, repeats = [], validation["repeats"]["found"]
    if test := validation["clean"]:
        lines += [
            f"Accuracy on {test['images']:,} held-out images: {test['model']:.1%}, against "
            f"{test['linear_probe']:.1%} for a linear probe.",
            f"With nothing painted on, {comparison(test)}.",
            _weakest(validation["classes"]),
        ]
    if repeats:
        lines.append(f"Left out {repeats:,} held-out images that nearly repeat a training image.")
    if unmeasured := [name for name, own in validation["classes"].items() if not own]:
        lines.append(not_measured(unmeasured, "too few or too alike"))
    lines.append(
        "`comp-keras evaluate` measures on new photos, and under occluders with --occlusion."
    )
    return "\n".join(lines)


def not_measured(names: list[str], cause: str) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return f"Not measured, since their images are {cause}: {', '.join(names[:_MOST_NAMED])}{more}."


def comparison(test: dict[str, float]) -> str:
    lead = test["model"] - test["linear_probe"]
    is_clear = abs(lead) > test["margin"]
    if test["images"] < _FEWEST_IMAGES or not (is_clear or test["margin"] <= _WIDEST_TIE):
        return "there are too few images to tell which is better"
    if not is_clear:
        return "a linear probe is as good as this model"
    winner, loser = ("this model", "a linear probe")[:: 1 if lead > 0 else -1]
    return f"{winner} is {100 * abs(lead):.1f} points better than {loser}"


def _weakest(classes: dict[str, Any]) -> str:
    with_errors = [(name, own) for name, own in classes.items() if own and own["model"] < 1]
    weakest = sorted(with_errors, key=lambda pair: pair[1]["model"])[:_WEAKEST_CLASSES]
    names = ", ".join(f"{name} ({own['model']:.0%} of {own['images']})" for name, own in weakest)
    return f"Weakest of the measured classes: {names or 'none has a mistake'}."
