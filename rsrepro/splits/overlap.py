"""Gather all the evidence that images overlap: bytes, names, footprints, video clips and pixels."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.record import Sample
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.splits.features import ImageFile
from rsrepro.splits.footprints import overlapping_footprints
from rsrepro.splits.groups import Link, equal_keys, group_numbers, linked_to_first, same_bytes
from rsrepro.splits.info import Subset
from rsrepro.splits.matching import Match, matches_across, same_pixels, single_threaded_libraries
from rsrepro.splits.names import same_source
from rsrepro.splits.sketches import describe, near_copies
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import verify_content
from rsrepro.splits.video import Clip, find_clips, is_fixed_camera, moving_clips
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

KNOWN_PAIRS = Path(__file__).with_name("known_pairs.json")


@dataclass(frozen=True)
class Evidence:
    """What ties a list of images together, by their positions in it."""

    samples: Sequence[Sample]
    links: Sequence[Link] = ()  # From names, footprints and the user.
    matches: Sequence[Match] = ()
    clips: Sequence[Clip] = ()
    stretches: Sequence[Link] = ()  # The stretches of time that long clips were cut into.
    cut: Sequence[Link] = ()  # The frames of each clip that was cut.

    @property
    def overlapping(self) -> list[Link]:
        """Link the images that overlap directly. A match also holds for the byte-identical copies of its images."""
        copies = {position: list(link) for link in same_bytes(self.samples) for position in link}
        pairs = (copies.get(first, [first]) + copies.get(second, [second]) for first, second, _ in self.matches)
        return [*same_bytes(self.samples), *self.links, *pairs, *chain(*(clip.neighbours for clip in self.clips))]

    @property
    def groups(self) -> NDArray[np.int64]:
        """Number the groups. Within a clip that was cut, only its stretches and true copies hold frames together."""
        clip_of = {position: number for number, frames in enumerate(self.cut) for position in frames}
        across = (link for link in self.overlapping if len({clip_of.get(each, ~each) for each in link}) > 1)
        return group_numbers(len(self.samples), [*same_bytes(self.samples), *self.links, *across, *self.stretches])


def find_overlap(
    images: Sequence[ImageFile], on_progress: OnProgress, *, only_groups: bool = False, by_name: bool = True
) -> Evidence:
    """Find the images that overlap.

    Args:
        images: The images. The result depends on their order, and not on the number of threads.
        on_progress: Called as each stage advances.
        only_groups: Find only enough pairs to form the groups, which is much faster on video.
        by_name: False where the images come from several datasets, so that their names mean nothing.
    """
    samples = [image.sample for image in images]
    if (known := known_pairs(samples)) is not None:
        return Evidence(samples, matches=known)
    with single_threaded_libraries():
        at = _distinct(samples)
        distinct, place = [images[each] for each in at], {samples[each].sha256: i for i, each in enumerate(at)}
        sketches = describe(distinct, on_progress)
        places = [place[sample.sha256] for sample in samples]
        evidence = Evidence(samples, overlapping_footprints(images))
        if by_name:
            links = same_source(samples, lambda position: images[position].features().thumbnail())
            evidence = replace(evidence, links=[*evidence.links, *links], clips=find_clips(samples, sketches[places]))
        joined = [[places[position] for position in link] for link in evidence.overlapping]
        found = same_pixels(distinct, on_progress, joined if only_groups else None)
        groups = group_numbers(len(at), [*joined, *(match[:2] for match in found)] if only_groups else [])
        found += near_copies(distinct, sketches, groups)
    return replace(evidence, matches=_at_positions(found, at))


def cut_clips(
    evidence: Evidence, images: Sequence[ImageFile], largest: float, length: float, on_progress: OnProgress
) -> Evidence:
    """Cut the clips in groups of more than `largest` images into stretches of `length`, and find what those share.

    A fixed camera's clip stays whole unless its names call it a video, since time does little to change its images.
    """
    moving = moving_clips(images, largest)
    in_moving = {position for clip in moving for position in chain(*clip.frames)}
    others = [clip for clip in evidence.clips if in_moving.isdisjoint(chain(*clip.frames))]
    evidence = replace(evidence, clips=[*others, *moving])
    groups = evidence.groups
    long = (clip for clip in evidence.clips if np.count_nonzero(groups == groups[clip.frames[0][0]]) > largest)
    clips = [clip for clip in long if clip.is_named or not is_fixed_camera(images, clip)]
    if not clips:
        return evidence
    stretches = list(chain(*(clip.stretches(length) for clip in clips)))
    evidence = replace(evidence, stretches=stretches, cut=[list(chain(*clip.frames)) for clip in clips])
    at = _distinct(evidence.samples)
    with single_threaded_libraries():
        found = matches_across([images[each] for each in at], evidence.groups[at], on_progress)
    return replace(evidence, matches=[*evidence.matches, *_at_positions(found, at)])


def content_key(samples: Sequence[Sample]) -> str:
    """Name a set of images by their bytes. The search also depends on their order, which rotated boxes change."""
    boxes = "horizontal" if samples[0].polygons is None else "oriented"
    return f"{digest(sorted({sample.sha256 for sample in samples}))}-{boxes}"


def known_pairs(samples: Sequence[Sample]) -> list[Match] | None:
    """Return the pairs that we ship for a published dataset, so that every machine gives it the same groups.

    Each pair is stored as two ranks in the sorted hashes of the dataset's images.
    """
    if (entry := json.loads(KNOWN_PAIRS.read_bytes()).get(content_key(samples))) is None:
        return None
    by_rank = sorted(_distinct(samples), key=lambda position: samples[position].sha256)
    return [Match(by_rank[first], by_rank[second]) for first, second in entry["pairs"]]


def shared_ground(
    workspace: Workspace,
    split: Split,
    subset: Subset,
    trained_on: Split,
    fraction: float = 1,
    on_progress: OnProgress = silent,
) -> tuple[NDArray[np.bool_], bool]:
    """Mark the images of a subset that overlap those of a model which trained on a `fraction` of `trained_on`.

    Returns:
        A flag for each sample of the subset, and whether the search was complete. It is not if images are gone or
        have changed: then only bytes and names are compared.
    """
    trained = take_fraction(trained_on, fraction)
    scored, overlap = split.subsets[subset], split.info.overlap
    has_no_overlap = subset != "train" and overlap and not getattr(overlap, f"{subset}_images")
    if has_no_overlap and {sample.sha256 for sample in trained.train} <= {sample.sha256 for sample in split.train}:
        return np.zeros(len(scored), bool), True
    samples, by_name = trained.train + scored, trained.info.dataset == split.info.dataset
    links = same_bytes(samples) + equal_keys((sample.source_image or sample).sha256 for sample in samples)
    found = None
    with suppress(UserError):
        verify_content(workspace, trained_on, on_progress)
        images = [ImageFile(sample, trained.root, trained.info.pixels, workspace.cache) for sample in trained.train]
        images += [ImageFile(sample, split.root, split.info.pixels, workspace.cache) for sample in scored]
        found = find_overlap(images, on_progress, by_name=by_name)
    links += found.overlapping if found else same_source(samples) if by_name else []
    return linked_to_first(len(trained.train), len(scored), links), found is not None


def _distinct(samples: Sequence[Sample]) -> list[int]:
    """Return the first position of each different file."""
    return sorted({sample.sha256: position for position, sample in reversed(list(enumerate(samples)))}.values())


def _at_positions(matches: Sequence[Match], positions: Sequence[int]) -> list[Match]:
    return [Match(positions[first], positions[second], transform) for first, second, transform in matches]
