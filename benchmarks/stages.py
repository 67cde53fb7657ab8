"""The two stages around the network, beside stock Ultralytics: making batches, and scoring raw outputs.

Times are processor time on one thread, except that scoring on a GPU is timed by the clock.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torchvision.ops import box_convert

from benchmarks.peer import StockTrainer
from rsrepro.evaluation.inference import network_input
from rsrepro.metrics.average_precision import ultralytics_ap
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scoring import Rule, accuracy, at_best_f1
from rsrepro.models.detector import DenseDetector, Targets, place
from rsrepro.models.nms import suppress
from rsrepro.runs.folder import list_runs
from rsrepro.splits.export import export_yolo
from rsrepro.splits.index import find_split
from rsrepro.splits.split import Split
from rsrepro.splits.store import load_split
from rsrepro.studies.load import load_study
from rsrepro.studies.recipe import Recipe
from rsrepro.training.batches import Batches
from rsrepro.training.pictures import Pictures
from rsrepro.training.schedule import Schedule
from rsrepro.training.trained import load_trained
from rsrepro.training.validation import gather_detections
from rsrepro.workspace import Workspace

ROWS = 8
TODAY = Rule(partial(ultralytics_ap, credit_unreached=False), at_best_f1, second_choice=True)


def quickest(
    work: Callable[[], Any], repeats: int, clock: Callable[[], float] = time.process_time
) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        started = clock()
        result = work()
        times.append(clock() - started)
    return min(times), result


def our_batches(workspace: Workspace, split: Split, recipe: Recipe) -> Batches:
    train, val = (Pictures(split.root, side, recipe.imgsz, workspace.cache) for side in (split.train, split.val))
    return Batches(train, val, Schedule(recipe, len(split.train)), seed=96)


def compare_loaders(batches: Batches, peer: StockTrainer, images: int) -> None:
    loader = peer.get_dataloader(peer.data["train"], peer.args.batch, rank=-1)
    theirs, _ = quickest(lambda: sum(1 for _ in loader), 2)
    tickets = list(islice(batches.tickets(0, 0), len(loader)))
    ours, _ = quickest(lambda: sum(len(batches[ticket].pixels) for ticket in tickets), 2)
    print(f"Loader: {images / ours:.0f} images/s against {images / theirs:.0f}.", end=" ")
    print(f"Per model of {ROWS}, {ROWS * theirs / ours:.1f}x less CPU time.")


@torch.no_grad()
def compare_scoring(label: str, detector: DenseDetector, batches: Batches, split: Split, peer: StockTrainer) -> None:
    device = next(detector.parameters()).device
    on_gpu, nms = device.type == "cuda", suppress
    if on_gpu:
        from rsrepro.training.kernels.nms import suppress_padded as nms
    tickets = [ticket for ticket in batches.tickets(0, 0) if ticket.validation and ticket.epoch == 0]
    ours_in, theirs_in, placements, on_canvas = [], [], [], []
    for _, pixels, targets, places in map(batches.__getitem__, tickets):
        images = network_input(pixels, device)
        height, width = images.shape[2:]
        with torch.autocast(device.type, torch.float16, on_gpu):
            boxes_xyxy, scores = detector.decode(detector(images), (height, width))
        ours_in.append((boxes_xyxy, scores))
        on_canvas.append((targets.image_index + sum(map(len, placements)), *targets[1:]))
        placements.append(places)
        targets = Targets(*(tensor.to(device) for tensor in targets))
        stock_batch = {
            "img": images[:, :0],
            "batch_idx": targets.image_index,
            "cls": targets.class_ids[:, None].float(),
            "bboxes": box_convert(targets.boxes_xyxy, "xyxy", "cxcywh") / images.new_tensor([width, height] * 2),
            **dict.fromkeys(["ori_shape", "ratio_pad", "im_file"], [""] * len(images)),
        }
        theirs_in.append(
            (torch.cat([box_convert(boxes_xyxy, "xyxy", "cxcywh"), scores], 2).mT.contiguous(), stock_batch)
        )

    def ours() -> Detections:
        detections = gather_detections([nms(*outputs) for outputs in ours_in], placements)
        accuracy(detections, labels, TODAY)
        return detections

    def theirs() -> list[float]:
        validator.init_metrics(peer.model)
        for predictions, stock_batch in theirs_in:
            validator.update_metrics(validator.postprocess(predictions), stock_batch)
        return list(validator.get_stats().values())[:4]

    peer.test_loader, labels = None, Labels.of(split.val)
    validator = peer.get_validator()
    validator.device, validator.data, validator.training = device, peer.data, True
    clock = time.perf_counter if on_gpu else time.process_time  # Both end with their figures on the host.
    (our_s, detections), (their_s, expected) = quickest(ours, 3, clock), quickest(theirs, 3, clock)

    # Ultralytics scores unclipped boxes on the padded canvas, so that is where the two can be equal.
    rows = [one[one[:, 4] > 0].numpy(force=True) for outputs in ours_in for one in nms(*outputs)]
    canvas_labels = Labels(*(torch.cat(column).numpy() for column in zip(*on_canvas, strict=True)))
    figures = accuracy(Detections.from_rows(rows), canvas_labels, TODAY).model_dump().values()
    difference = max(abs(one - other) for one, other in zip(figures, expected, strict=True))
    print(
        f"Scoring {label}, {len(detections.class_ids) / len(split.val):.0f} detections an image, "
        f"mAP50 {expected[2]:.3f}: "
        f"{our_s:.3f} s against {their_s:.3f} s, {their_s / our_s:.1f}x. Metrics differ by at most {difference:.0e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="with a split named nwpu; each run on it with weights is scored")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda:N")
    parser.add_argument("--no-loader", action="store_true")
    arguments = parser.parse_args()
    workspace = Workspace.open(arguments.workspace)
    split, recipe = load_split(workspace, find_split(workspace, "nwpu").id), load_study("ffr").recipe
    with tempfile.TemporaryDirectory() as folder:
        data_yaml = export_yolo(workspace, split, Path(folder, "yolo"))
        peer = StockTrainer("yolov8n", recipe, data_yaml, Path(folder, "run"), device=str(arguments.device))
        peer.setup_model()
        peer.set_model_attributes()
        torch.set_num_threads(1)
        if not arguments.no_loader:
            compare_loaders(our_batches(workspace, split, recipe), peer, len(split.train))
        for run in list_runs(workspace):
            if (spec := run.spec()) and spec.split_id == split.info.id and run.weights("strict").exists():
                detector = place(load_trained(workspace, spec, "strict"), arguments.device)
                if isinstance(detector, DenseDetector) and spec.recipe.fraction == 1:
                    label = f"{spec.model.name} after {spec.recipe.epochs} epochs at {spec.recipe.imgsz} px"
                    batches = our_batches(workspace, split, spec.recipe.model_copy(update={"val_period": 1}))
                    compare_scoring(label, detector, batches, split, peer)


if __name__ == "__main__":
    main()
