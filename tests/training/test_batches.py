import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from rsrepro.training import images
from rsrepro.training.batches import Batches, BatchIndex, load_batches
from rsrepro.training.images import ImageCache
from tests.training.helpers import batches_of, tiny_recipe

PLAIN = dict.fromkeys(["mosaic", "mixup", "hsv_h", "hsv_s", "hsv_v", "translate", "scale", "fliplr"], 0)


def epoch_of(scenes, recipe, seed=96, epoch=0, **options):
    """A hash of each training image, in order."""
    batches = batches_of(scenes, recipe, seed, **options)
    pixels = torch.cat([batches[BatchIndex(epoch, number)].pixels for number in range(4)])
    return [hash(image.numpy().tobytes()) for image in pixels]


def test_an_epoch_shows_each_image_once_in_an_order_of_its_seed_and_epoch(scenes):
    orders = [epoch_of(scenes, tiny_recipe(**PLAIN), *key) for key in [(96, 0), (97, 0), (96, 1)]]
    assert len(set(orders[0])) == len(scenes[1].train)
    assert sorted(orders[0]) == sorted(orders[1]) == sorted(orders[2])
    assert len(set(map(tuple, orders))) == 3


def test_augmentation_differs_by_seed_and_epoch_and_by_nothing_else(scenes):
    first = epoch_of(scenes, tiny_recipe())
    assert set(first).isdisjoint(epoch_of(scenes, tiny_recipe(), seed=97) + epoch_of(scenes, tiny_recipe(), epoch=1))
    assert epoch_of(scenes, tiny_recipe()) == first


@pytest.mark.parametrize(("epoch", "closed"), [(1, False), (2, True)])
def test_the_last_epochs_have_neither_mosaic_nor_mixup(scenes, epoch, closed):
    unmixed = epoch_of(scenes, tiny_recipe(mosaic=0, mixup=0), epoch=epoch)
    assert (epoch_of(scenes, tiny_recipe(), epoch=epoch) == unmixed) == closed


@pytest.mark.parametrize("budget", [0, 50_000])
def test_images_beyond_the_cache_budget_are_the_same(scenes, budget):
    assert epoch_of(scenes, tiny_recipe(), cache_bytes=budget) == epoch_of(scenes, tiny_recipe())
    assert any(file.stat().st_size <= budget for file in scenes[0].cache.glob("*.pixels")) == bool(budget)


def test_a_cache_follows_the_memory_and_the_disk_and_keeps_what_it_has(scenes, tmp_path, monkeypatch):
    split = scenes[1]
    plain = ImageCache(split.root, split.train, split.info.pixels, 64)
    monkeypatch.setattr(images, "FILE_BYTES", 30_000)
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    for memory_bytes, disk_bytes, limit in [
        (10**9, 0, 0),
        (120_000, 10**9, 60_000),
        (0, 0, 60_000),
        (10**9, 130_000, 90_000),
    ]:
        monkeypatch.setattr(images, "usable_memory_bytes", Mock(return_value=memory_bytes))
        monkeypatch.setattr("shutil.disk_usage", Mock(return_value=Mock(free=disk_bytes)))
        cache = ImageCache(split.root, split.train, split.info.pixels, 64, tmp_path, cache_bytes=None, memory_share=0.5)
        assert limit - 30_000 < cache.kept_bytes <= limit < cache.nbytes
        assert sum(file.stat().st_size for file in tmp_path.glob("*.pixels")) == cache.kept_bytes
        assert all(np.array_equal(cache[index], plain[index]) for index in range(len(split.train)))


class WithoutSharedMemory(Batches):
    """From its third batch on, a loader can make no file, which stands for a full /dev/shm."""

    def __getitem__(self, index):
        import resource

        if index.number == 2 and torch.utils.data.get_worker_info():
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        return super().__getitem__(index)


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is shared memory a file.")
def test_every_batch_arrives_although_shared_memory_fills_up(scenes, caplog):
    batches = WithoutSharedMemory(scenes[1], tiny_recipe(epochs=1), 96, scenes[0].cache)
    loaded = dict(load_batches(batches, batches.indices(), workers=1, pinned=False))
    assert list(loaded) == list(batches.indices())
    assert all(torch.equal(batch.pixels, batches[index].pixels) for index, batch in loaded.items())
    assert "Shared memory is full" in caplog.text


def test_validation_boxes_map_back_to_the_labels(scenes):
    batches = batches_of(scenes, tiny_recipe(epochs=1, batch=2))
    seen = []
    for _, batch in load_batches(batches, batches.indices(0, 7), workers=0, pinned=False):
        for position, (index, placement) in enumerate(batch.placements.items()):
            boxes = batch.targets.boxes[batch.targets.image_index == position].numpy()
            np.testing.assert_allclose(placement.to_original(boxes), scenes[1].val[index].boxes_xyxy, atol=1e-3)
            seen.append(index)
    assert sorted(seen) == list(range(len(scenes[1].val)))
