"""Find the frames of video clips, whose neighbours are near-copies even where no features match, as over water."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.record import Sample
from rsrepro.splits.features import SPAN, Bytes, ImageFile
from rsrepro.splits.groups import Link
from rsrepro.splits.matching import verify
from rsrepro.splits.names import MAX_SOURCE_SHARE, source_names
from rsrepro.splits.sketches import SKETCH_PX

Frame = list[int]  # The positions of an image and of its augmented copies.

_VIDEO_FILE = re.compile(r".*[._ -](mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|mts)(?=[^a-z].*\d|\d)")
_VIDEO_WORD = re.compile(r"(?<![a-z])(frame|video|vid|clip)(?![a-z])")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_OTHERS_COMPARED, _FRAMES_NEARBY = 200, 10
# Each is two limits: the share of distant images that may resemble a frame more than the next frame does, and the
# least correlation between a frame and the next.
_ALIKE, _CLOSE = (0.05, 0.6), (0.25, 0.3)
_CALM_LEVELS = 20  # The root mean square of two sketches' difference, in grey levels.
_STILL_SHIFT = 0.02 * SPAN
_PAIRS_TRIED = 20
_WINDOW = 5  # A run of frames goes on while most of this many neighbours are alike.


class Clip(NamedTuple):
    """Frames in the order of time."""

    frames: list[Frame]
    is_named: bool  # The files' names say that it is a video. Otherwise only their looks do.

    @property
    def neighbours(self) -> list[Link]:
        return [first + second for first, second in pairwise(self.frames)]

    def stretches(self, length: float) -> list[Link]:
        """Cut the clip into stretches of about this many images, and a shorter last one."""
        stretches: dict[float, Frame] = defaultdict(list)
        starts = np.cumsum([0, *map(len, self.frames[:-1])])
        for start, frame in zip(starts.tolist(), self.frames, strict=True):
            stretches[(start + 0.5) // length] += frame
        return list(stretches.values())


def find_clips(samples: Sequence[Sample], sketches: Bytes) -> list[Clip]:
    """Find clips: series of numbered files that are named as frames, and runs of files that each resemble the next."""
    series = _numbered_series(samples)
    frames = list(chain(*series.values()))
    firsts = [frame[0] for frame in frames]
    sizes = np.array([(samples[first].width, samples[first].height) for first in firsts])
    same_size = (sizes[:-1] == sizes[1:]).all(axis=1)
    by_pixels = _likeness(sketches[firsts])
    by_boxes = _likeness(np.array([_box_sketch(samples[first]) for first in firsts]))
    # Similar boxes count as evidence only if the pixels are also similar, as on open water.
    is_calm = np.array(
        [cv2.norm(sketches[a], sketches[b]) <= _CALM_LEVELS * SKETCH_PX for a, b in pairwise(firsts)], bool
    )
    alike, close = (by_pixels[0] | (by_boxes[0] & is_calm)) & same_size, by_pixels[1] & same_size
    # One pair may be alike by chance, or differ because the camera turns. So several pairs in a row decide.
    in_run = np.convolve(alike, np.ones(_WINDOW))[_WINDOW // 2 :][: len(alike)] > _WINDOW / 2 if len(alike) else alike
    continues = in_run & (alike | close)

    clips, start = [], 0
    for name, members in series.items():
        pairs, start = slice(start, start + len(members) - 1), start + len(members)
        if len(members) > 1 and same_size[pairs].mean() > 0.5:
            is_small, share_alike = len(members) <= MAX_SOURCE_SHARE * len(frames), alike[pairs].mean()
            is_named = _VIDEO_FILE.match(f"{name[1]}-0") or (
                _VIDEO_WORD.search("/".join(name)) and (is_small or share_alike > 0.5)
            )
            if is_named or (is_small and len(members) >= _WINDOW and share_alike > 0.7):
                clips.append(Clip(members, bool(is_named)))
                continues[max(pairs.start - 1, 0) : start] = False
    return clips + [Clip(run, is_named=False) for run in _runs(frames, continues)]


def moving_clips(images: Sequence[ImageFile], least_frames: float) -> list[Clip]:
    """Find long series in which most files overlap the next. A camera may move too fast for them to look alike."""
    clips = []
    for name, frames in _numbered_series([image.sample for image in images]).items():
        if len(frames) > max(least_frames, _WINDOW):
            pairs = [(a[0], b[0], False) for a, b in pairwise(frames)][:: len(frames) // _PAIRS_TRIED + 1]
            if 2 * len(verify(images, pairs)) > len(pairs):
                is_named = _VIDEO_FILE.match(f"{name[1]}-0") or _VIDEO_WORD.search("/".join(name))
                clips.append(Clip(frames, bool(is_named)))
    return clips


def is_fixed_camera(images: Sequence[ImageFile], clip: Clip) -> bool:
    """Tell whether most frames show the very view that they do half a clip later."""
    firsts, points = [frame[0] for frame in clip.frames], np.array([[[0.25, 0.25], [0.75, 0.25], [0.5, 0.5]]]) * SPAN
    pairs = [(a, b, False) for a, b in zip(firsts, firsts[len(firsts) // 2 :], strict=False)]
    pairs = pairs[:: len(pairs) // _PAIRS_TRIED + 1]
    moved = (
        cv2.perspectiveTransform(points, transform) for *_, transform in verify(images, pairs) if transform is not None
    )
    return 2 * sum(np.abs(each - points).max() < _STILL_SHIFT for each in moved) > len(pairs)


def _numbered_series(samples: Sequence[Sample]) -> dict[tuple[str, str], list[Frame]]:
    """Put the frames in the natural order of their names, by their folder and by their name less its last number."""
    names = source_names(samples)
    folders = [str(PurePosixPath(sample.path).parent).casefold() for sample in samples]
    prefixes = [video[0] if (video := _VIDEO_FILE.match(name)) else _LAST_NUMBER.sub("#", name) for name in names]
    # A clip may be spread over train/ and val/. Folders part the clips only where they reuse the same names.
    uses = Counter(name for name, _ in set(zip(names, folders, strict=True)))
    reused: Counter[str] = Counter()
    for name, prefix in zip(names, prefixes, strict=True):
        reused[prefix] += 1 if uses[name] > 1 else -1
    series: dict[tuple[str, str], dict[str, Frame]] = defaultdict(lambda: defaultdict(list))
    for position in sorted(range(len(samples)), key=lambda position: _natural(names[position])):
        prefix = prefixes[position]
        is_by_folder = reused[prefix] > 0 and not _VIDEO_FILE.match(names[position])
        series[folders[position] if is_by_folder else "", prefix][names[position]].append(position)
    return {key: list(series[key].values()) for key in sorted(series, key=lambda key: _natural("/".join(key)))}


def _natural(name: str) -> list[str]:
    """Return a key by which 9 sorts before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _box_sketch(sample: Sample) -> NDArray[np.uint8]:
    """Draw each object as a soft spot. Small boats on rough water show in the labels when pixels hide them."""
    corners = sample.boxes_xyxy.reshape(-1, 2, 2) * SKETCH_PX / np.array([sample.width, sample.height])
    centres, spreads = corners.mean(axis=1)[..., None], np.maximum(np.ptp(corners, axis=1) / 4, 1)[..., None]
    spots = np.exp(-(((np.arange(SKETCH_PX) + 0.5 - centres) / spreads) ** 2) / 2)
    return (255 * (spots[:, 1].T @ spots[:, 0]).clip(max=1)).astype(np.uint8)


def _likeness(sketches: Bytes) -> NDArray[np.bool_]:
    """Compare each sketch with the next. Return a (2, n - 1) array: whether they are alike, and whether close.

    Both are judged against the images that lie far away in the order, since all of a dataset may look much the same.
    """
    others = np.arange(0, len(sketches), len(sketches) // _OTHERS_COMPARED + 1)
    theirs = sketches[others].reshape(len(others), -1).astype(float)
    found = np.zeros((2, len(sketches) - 1), bool)
    for start in range(0, len(sketches) - 1, 1_000):
        block = sketches[start : start + 1_001].reshape(-1, SKETCH_PX**2).astype(float)
        at, ours, nexts = start + np.arange(len(block) - 1), block[:-1], block[1:]
        distances = (ours**2).sum(axis=1)[:, None] + (theirs**2).sum(axis=1) - 2 * ours @ theirs.T
        is_far = np.abs(at[:, None] - others) > min(_FRAMES_NEARBY, 1 + len(sketches) // 6)
        closer = is_far & (distances <= ((ours - nexts) ** 2).sum(axis=1)[:, None])
        rank = (closer.sum(axis=1) + 0.1) / (is_far.sum(axis=1) + 0.1)
        block -= block.mean(axis=1, keepdims=True)
        block /= np.linalg.norm(block, axis=1, keepdims=True) + 1
        correlation = (ours * nexts).sum(axis=1)
        found[:, at] = [(rank <= share) & (correlation >= least) for share, least in (_ALIKE, _CLOSE)]
    return found


def _runs(frames: list[Frame], continues: NDArray[np.bool_]) -> Iterator[list[Frame]]:
    for start, end in pairwise([0, *(np.flatnonzero(~continues) + 1).tolist(), len(frames)]):
        if end - start > 1:
            yield frames[start:end]
