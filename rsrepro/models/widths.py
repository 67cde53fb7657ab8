"""Find the widths at which a baseline has a given number of FLOPs, which makes it a control."""

import math
from collections.abc import Callable, Mapping

from rsrepro.errors import UserError

_TOLERANCE = 0.03  # A control's FLOPs may be this far from the target.
_CLOSE_ENOUGH = 0.01  # The search for its widths stops here.
_STEP = 8  # Ultralytics rounds every width to a multiple of this.
_MOST_STEPS = 16  # To the next width that can be built. Attention blocks take only some, such as multiples of 64.


def match_widths(
    widths: Mapping[int, int], gflops_of: Callable[[Mapping[int, int]], float], target: float
) -> dict[int, int]:
    """Widen all stages as evenly as their layers allow. A target below the baseline's FLOPs narrows them.

    Args:
        widths: The baseline's channels, by the width that its YAML states.
        gflops_of: Measures the baseline with other channels. It raises UserError if they cannot be built.
        target: The GFLOPs to reach.

    Returns:
        Channels, keyed as `widths` is. They differ from the baseline's, so that the control is a network of its own.
    """
    measured: dict[tuple[int, ...], float] = {}

    def ratio(trial: Mapping[int, int]) -> float:
        """Return the FLOPs as a share of the target, or NaN for widths that cannot be built."""
        if (key := tuple(trial.values())) not in measured:
            try:
                measured[key] = gflops_of(trial) / target
            except UserError:
                measured[key] = math.nan
        return measured[key]

    sign = 1 if ratio(widths) <= 1 else -1  # Widen, or narrow.
    step = sign * _STEP

    def is_allowed(trial: Mapping[int, int]) -> bool:
        """Say whether widths can be built, and do not pass the target by too much."""
        return (ratio(trial) - 1) * sign <= _TOLERANCE

    # FLOPs grow with the square of the width, or more slowly, so this start lies between the baseline and the target.
    factor = ratio(widths) ** -0.5
    best = {stated: width + int(width * (factor - 1) / _STEP) * _STEP for stated, width in widths.items()}
    if not is_allowed(best):
        best = dict(widths)
    # Then the stage that has changed least takes a step, until the target is reached or no stage can go further.
    movable = set(widths)
    while movable and ((1 - ratio(best)) * sign > _CLOSE_ENOUGH or best == widths):
        stage = min(movable, key=lambda stated: (sign * (best[stated] + step) / widths[stated], stated))
        next_widths = (best[stage] + step * count for count in range(1, _MOST_STEPS + 1))
        trials = (best | {stage: width} for width in next_widths if width > 0)
        trial = next((each for each in trials if not math.isnan(ratio(each))), None)
        if trial and ratio(trial) != ratio(best) and is_allowed(trial):
            best = trial
        else:
            movable.remove(stage)
    if not abs(ratio(best) - 1) <= _TOLERANCE:
        raise UserError(
            f"No width of the baseline comes within {_TOLERANCE:.0%} of the full model's {target:.1f} GFLOPs. "
            "Set `control: false`."
        )
    return best
