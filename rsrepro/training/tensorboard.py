"""Write a run's per-epoch losses and scores as TensorBoard events."""

import re
from collections.abc import Sequence

from rsrepro.runs.folder import Epoch
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace


class TensorBoardWriter:
    """One run's events."""

    def __init__(self, workspace: Workspace, spec: RunSpec) -> None:
        from tensorboardX import SummaryWriter

        name = re.sub(r"[^\w+=.-]", "_", spec.model.name, flags=re.ASCII)[:100]
        folder = workspace.tensorboard / f"{name}_seed{spec.seed}_{spec.id[:8]}"
        # A resumed run writes its whole history again, in the place of what a lost attempt wrote.
        self._writer, self._written = SummaryWriter(str(folder), purge_step=0), 0

    def write(self, history: Sequence[Epoch], loss_names: Sequence[str]) -> None:
        """Add the epochs that are new. A loss has the tag that Ultralytics gives it."""
        tags = [f"{name.lower().replace('class', 'cls').replace(' ', '_')}_loss" for name in loss_names]
        for number, epoch in list(enumerate(history, 1))[self._written :]:
            values = {f"metrics/{name}": value for name, value in epoch.accuracy or ()}
            for subset, losses in [("train", epoch.train_loss), ("val", epoch.val_loss or ())]:
                values |= {f"{subset}/{tag}": value for tag, value in zip(tags, losses, strict=False)}
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, number)
        self._written = len(history)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
