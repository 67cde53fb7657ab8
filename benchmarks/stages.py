"""Time two stages around the network beside stock Ultralytics: making batches, and scoring raw outputs.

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

from benchmarks.peer import StockObbTrainer, StockTrainer
from rsrepro.launch.options import LaunchOptions
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scoring import Rule, accuracy, at_best_f1, ultralytics_ap
from rsrepro.models.detector import DenseDetector, place
from rsrepro.models.nms import MIN_CONFIDENCE, nms
from rsrepro.runs.folder import list_runs
from rsrepro.splits.export import export_yolo
from rsrepro.splits.info import find_split
from rsrepro.splits.split import Split
from rsrepro.splits.store import load_split
from rsrepro.studies.load import load_study
from rsrepro.training.batches import Batches
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.validation import gather_detections
from rsrepro.workspace import Workspace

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


def compare_loaders(batches: Batches, peer: StockTrainer, images: int, repeats: int) -> None:
    loader = peer.get_dataloader(peer.data["train"], peer.args.batch, rank=-1)
    theirs, _ = quickest(lambda: sum(1 for _ in loader), repeats)
    indices = list(islice(batches.indices(), len(loader)))
    ours, _ = quickest(lambda: sum(len(batches[index].pixels) for index in indices), repeats)
    print(f"Loader: {images / ours:.0f} images/s against {images / theirs:.0f}, {theirs / ours:.2f}x for each row.")


@torch.no_grad()
def compare_scoring(
    label: str, detector: DenseDetector, batches: Batches, split: Split, peer: StockTrainer, repeats: int
) -> None:
    device = next(detector.parameters()).device
    on_gpu, run_nms = device.type == "cuda", nms
    if on_gpu and not detector.oriented:
        from rsrepro.training.kernels.nms import nms_padded as run_nms
    ours_in, theirs_in, placements, on_canvas = [], [], [], []
    for batch in (batches[index] for index in batches.indices() if index.subset == "val" and index.epoch == 0):
        images, targets = batch.on(device)
        height, width = images.shape[2:]
        with torch.autocast(device.type, torch.float16, on_gpu):
            boxes, scores = detector.decode(detector(images), (height, width))
        ours_in.append((boxes, scores))
        on_canvas.append((batch.targets.image_index + sum(map(len, placements)), *batch.targets[1:]))
        placements.append(batch.placements)
        true, found = (b if detector.oriented else box_convert(b, "xyxy", "cxcywh") for b in (targets.boxes, boxes))
        stock_batch = {
            "img": images[:, :0],
            "batch_idx": targets.image_index,
            "cls": targets.class_ids[:, None].float(),
            "bboxes": true / images.new_tensor([width, height, width, height, 1][: true.shape[1]]),
            **dict.fromkeys(["ori_shape", "ratio_pad", "im_file"], [""] * len(images)),
        }
        theirs_in.append((torch.cat([found[..., :4], scores, found[..., 4:]], 2).mT.contiguous(), stock_batch))

    def ours() -> Detections:
        detections = gather_detections([run_nms(*outputs) for outputs in ours_in], placements)
        accuracy(detections, labels, TODAY)
        return detections

    def theirs() -> list[float]:
        validator.init_metrics(peer.model)
        for predictions, stock_batch in theirs_in:
            validator.update_metrics(validator.postprocess(predictions), stock_batch)
        return list(validator.get_stats().values())[:4]

    peer.test_loader, labels = None, Labels.of(split.val)
    validator = peer.get_validator()
    validator.args.conf = MIN_CONFIDENCE  # For oriented boxes it would look only at those above 0.01.
    validator.device, validator.data, validator.training = device, peer.data, True
    clock = time.perf_counter if on_gpu else time.process_time  # Both end with their figures on the host.
    (our_s, detections), (their_s, expected) = quickest(ours, repeats, clock), quickest(theirs, repeats, clock)

    # Ultralytics scores unclipped boxes on the padded canvas, so that is where the two can be equal.
    rows = [one[one[:, -2] > 0].numpy(force=True) for outputs in ours_in for one in run_nms(*outputs)]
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
    parser.add_argument("workspace", type=Path, help="each of its runs on the split is scored")
    parser.add_argument("--dataset", default="nwpu", help="the name of a split")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda:N")
    parser.add_argument("--no-loader", action="store_true")
    parser.add_argument("--cache-gb", type=float, default=LaunchOptions.cache_gb, help="0 decodes every image")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    workspace = Workspace.open(arguments.workspace)
    split, recipe = load_split(workspace, find_split(workspace, arguments.dataset).id), load_study("ffr").recipe
    with tempfile.TemporaryDirectory() as folder:
        data_yaml = export_yolo(workspace, split, Path(folder, "yolo"))
        kind, model = (StockObbTrainer, "yolov8n-obb.yaml") if split.info.oriented else (StockTrainer, "yolov8n.yaml")
        peer = kind(model, recipe, data_yaml, Path(folder, "run"), device=str(arguments.device))
        peer.setup_model()
        peer.set_model_attributes()
        torch.set_num_threads(1)
        if not arguments.no_loader:
            cache_bytes = LaunchOptions(cache_gb=arguments.cache_gb).resources().cache_bytes
            batches = Batches(split, recipe, 96, workspace.cache, cache_bytes=cache_bytes)
            compare_loaders(batches, peer, len(split.train), arguments.repeats)
        for run in list_runs(workspace):
            if (spec := run.spec()) and spec.split_id == split.info.id and run.weights("strict").exists():
                detector = place(load_trained(workspace, spec, "strict"), arguments.device)
                if isinstance(detector, DenseDetector) and spec.recipe.fraction == 1:
                    label = f"{spec.model.name} after {spec.recipe.epochs} epochs at {spec.recipe.imgsz} px"
                    batches = Batches(split, spec.recipe.model_copy(update={"val_period": 1}), 96, workspace.cache)
                    compare_scoring(label, detector, batches, split, peer, arguments.repeats)


if __name__ == "__main__":
    main()
