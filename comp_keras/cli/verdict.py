"""The last lines of `comp-keras train`: `model.validation` in plain words."""

from typing import Any

from comp_keras.compnet.model import CompositionalNet

# These were set by hand.
_FEWEST_IMAGES = 30  # With fewer held-out images, no winner is named.
_WIDEST_TIE = 0.05  # A lead that is less certain than this does not show that the two are equal.
_WEAKEST_CLASSES = 3
_TESTS = {"clean": "With nothing painted on", "occluded": "With painted occluders"}


def verdict(model: CompositionalNet) -> str:
    validation = model.validation
    if validation is None:
        return "No images were held out. `comp-keras evaluate` measures the accuracy on new ones."
    if model.num_classes == 1:
        return "With one class there is no accuracy to measure."
    tests = {title: validation[key] for key, title in _TESTS.items() if validation[key]}
    lines = [f"{'Accuracy on held-out images':<28}{'This model':>12}{'Linear probe':>14}  Images"]
    lines += [
        f"  {title:<26}{test['model']:>12.1%}{test['linear_probe']:>14.1%}{test['images']:>8,}"
        for title, test in tests.items()
    ]
    lines += [f"{title}, {comparison(test)}." for title, test in tests.items()]
    if validation["occluded"]:
        lines.append("Painted occluders flatter this model, which trained on others like them.")
    return "\n".join([*lines, *_weakest(validation["classes"]), *_repeats(**validation["repeats"])])


def comparison(test: dict[str, float]) -> str:
    lead = test["model"] - test["linear_probe"]
    is_clear = abs(lead) > test["margin"]
    if test["images"] < _FEWEST_IMAGES or not (is_clear or test["margin"] <= _WIDEST_TIE):
        return "there are too few images to tell which is better"
    if not is_clear:
        return "a linear probe is as good as this model"
    winner, loser = ("this model", "a linear probe")[:: 1 if lead > 0 else -1]
    return f"{winner} is {100 * abs(lead):.1f} points better than {loser}"


def _weakest(classes: dict[str, Any]) -> list[str]:
    with_errors = [(name, own) for name, own in classes.items() if own and own["model"] < 1]
    weakest = sorted(with_errors, key=lambda pair: pair[1]["model"])[:_WEAKEST_CLASSES]
    names = ", ".join(f"{name} ({own['model']:.0%} of {own['images']})" for name, own in weakest)
    return [f"Weakest classes: {names or 'none has a mistake'}."]


def _repeats(found: int, left_out: int) -> list[str]:
    if found > left_out:
        return [
            "Most held-out images nearly repeat a training image, so both accuracies are too good. "
            "Run `comp-keras evaluate` on other photos."
        ]
    return [f"Left out {found:,} held-out images that nearly repeat a training image."] * bool(
        found
    )
