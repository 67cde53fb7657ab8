"""TIFFs as GDAL writes them, and the one scale of a dataset's images."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from rsrepro.datasets.images import BadImage, inspect_image, pixels_for_prediction, read_image
from rsrepro.datasets.read import DARK, read_dataset
from rsrepro.datasets.record import Pixels
from rsrepro.datasets.tiles import write_tiles
from rsrepro.utils import silent
from tests.datasets.layouts import Scene, encoded, put, refusal

BANDS = np.random.default_rng(0).integers(1, 250, size=(32, 48, 8), dtype=np.uint8)
DEEP = BANDS.astype(np.uint16) * 16
RGB = BANDS[..., :3]
GDAL = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}


def write(root, *images, **options):
    put(root / "classes.txt", "ship")
    for index, values in enumerate(images):
        put(root / f"{index}.txt", "0 0.5 0.5 0.5 0.5")
        tifffile.imwrite(root / f"{index}.tif", values, **options)
    return root


def colours(root, **options):
    dataset = read_dataset("mine", root, **options)
    return [read_image(root / sample.path, dataset.pixels)[..., ::-1] for sample in dataset.samples]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        pytest.param(BANDS[..., :4], {"photometric": "rgb", "extrasamples": [2]}, id="infrared-as-alpha"),
        pytest.param(RGB, GDAL, id="8-bit-grey-with-extra-samples"),
        pytest.param(DEEP[..., :4], GDAL, id="16-bit"),
        pytest.param(DEEP, {**GDAL, "compression": "lzw", "predictor": True, "tile": (16, 16)}, id="tiled"),
        pytest.param(DEEP, {**GDAL, "compression": "zstd", "bigtiff": True, "byteorder": ">"}, id="bigtiff"),
        pytest.param(np.moveaxis(DEEP, 2, 0), {**GDAL, "planarconfig": "separate"}, id="band-interleaved"),
        pytest.param(np.moveaxis(DEEP, 2, 0), {"metadata": None}, id="a-page-a-band"),
        pytest.param(DEEP, {}, id="tifffile-defaults"),
        pytest.param(DEEP // 2, GDAL, id="11-bit"),
        pytest.param(DEEP.astype(np.int16) * 4, GDAL, id="signed-14-bit"),
        pytest.param(BANDS.astype(np.float32) / 256, GDAL, id="reflectance"),
    ],
)
def test_satellite_tiffs_give_their_first_three_bands(tmp_path, values, options):
    assert np.array_equal(colours(write(tmp_path, values, **options))[0], RGB)
    assert read_dataset("mine", tmp_path).pixels != Pixels()  # Format 1 read them otherwise, so the id must change.


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("RGB", None),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("L", "tiff_lzw"),
        ("RGBA", None),
        ("P", None),
        ("1", None),
        ("CMYK", None),
    ],
)
def test_ordinary_tiffs_keep_the_pixels_and_the_id_of_format_1(tmp_path, mode, compression):
    write(tmp_path, RGB)
    file = put(tmp_path / "0.tif", encoded(Image.fromarray(RGB).convert(mode), "TIFF", compression=compression))
    assert read_dataset("mine", tmp_path, bands=(1, 2, 3)).pixels == Pixels()
    assert np.array_equal(read_image(file, Pixels()), read_image(file, None))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_opencv_turns_it(tmp_path, orientation):
    write(tmp_path, RGB, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(read_image(tmp_path / "0.tif", Pixels()), read_image(tmp_path / "0.tif", None))


def test_overviews_are_not_taken_for_bands(tmp_path):
    write(tmp_path, DEEP[..., 0], metadata=None)
    tifffile.imwrite(tmp_path / "0.tif", DEEP[::2, ::2, 0], append=True, subfiletype=1, metadata=None)
    assert (colours(tmp_path)[0] == BANDS[..., :1]).all()


def test_bands_are_chosen_by_number(tmp_path):
    write(tmp_path, DEEP, **GDAL)
    assert np.array_equal(colours(tmp_path, bands=(8, 3, 2))[0], BANDS[..., [7, 2, 1]])
    assert "0.tif: has no band 9, only 8" in refusal(tmp_path, bands=(9, 2, 1))
    assert "counted from 1" in refusal(tmp_path, bands=(2, 1, 0))
    (tmp_path / "0.tif").unlink()
    put(tmp_path / "0.jpg", Scene("", 8, 8, ()).jpeg())
    assert "has no labelled TIFF" in refusal(tmp_path, bands=(3, 2, 1))


def test_one_scale_serves_dim_images_and_survives_a_glint(tmp_path):
    glint = DEEP.copy()
    glint[0, 0] = 40_000
    plain, glinting, dim = colours(write(tmp_path, DEEP, glint, BANDS.astype(np.uint16), **GDAL))
    assert np.array_equal(plain, RGB)
    assert np.array_equal(glinting[1:], RGB[1:])
    assert glinting[0, 0].tolist() == [255] * 3
    assert np.array_equal(dim, RGB // 16)


@pytest.mark.parametrize(
    ("dtype", "mark", "tagged", "shown"),
    [
        ("u2", 30_000, True, 0),
        ("u2", 65_535, False, 255),
        ("u2", 9999, False, 255),
        ("f4", 1e20, False, 255),
        ("i2", -9999, False, 0),
        ("f4", -99, False, 0),
        ("f4", np.nan, False, 0),
        ("f4", -9999, True, 0),
    ],
)
def test_no_data_leaves_the_scale_alone(tmp_path, dtype, mark, tagged, shown):
    values = DEEP.astype(dtype)
    values[:24] = mark
    (image,) = colours(write(tmp_path, values, **GDAL, extratags=[(42113, "s", 0, str(mark))] * tagged))
    assert np.array_equal(image[24:], RGB[24:])
    assert (image[:24] == shown).all()


def test_images_in_other_units_are_not_passed_in_silence(tmp_path):
    write(tmp_path, DEEP, DEEP.astype(np.float32) / 4096, **GDAL)
    assert read_dataset("mine", tmp_path).notes[DARK] == ["1.tif"]
    assert "decibels" in refusal(write(tmp_path, BANDS.astype(np.float32) / -10, **GDAL))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        pytest.param(BANDS.astype(np.int16) * -10, "decibels", id="hundredths-of-decibels"),
        pytest.param(
            np.pad(BANDS / 256, [(1, 0), (0, 0), (0, 0)], constant_values=9999) * (1 + BANDS[:1] / 999),
            "black",
            id="blurred-border",
        ),
        pytest.param(BANDS.astype(np.uint16) + 29_000, "blank", id="thermal"),
    ],
)
def test_a_scale_that_hides_the_objects_is_refused(tmp_path, values, cause):
    assert cause in refusal(write(tmp_path, values, **GDAL))


def test_odd_tags_print_nothing(tmp_path, capfd, recwarn):
    write(tmp_path, RGB, compression="jpeg", extratags=[(33550, "d", 3, (1, 1, 0)), (65000, "s", 0, "x")])
    assert colours(tmp_path)[0].shape == RGB.shape
    assert (*capfd.readouterr(), len(recwarn)) == ("", "", 0)


def test_format_1_splits_scale_each_image_by_its_brightest_value(tmp_path):
    for brightest, shift in {255: 0, 256: 4, 4095: 4, 4096: 8}.items():
        values = np.minimum(DEEP[..., 0], brightest)
        values[0, 0] = brightest
        file = put(tmp_path / "a.png", encoded(values, "PNG"))
        assert np.array_equal(read_image(file, None)[..., 0], values >> shift)


def test_new_images_take_the_trained_scale_or_else_share_one(tmp_path):
    images = [inspect_image(put(tmp_path / f"{k}.png", encoded(DEEP[..., 0] // k, "PNG"))) for k in (1, 16)]
    assert pixels_for_prediction(images, Pixels(white=512)).white == 512
    assert pixels_for_prediction(images, Pixels()).white == 4096


def test_tiles_follow_the_bands_and_are_not_reordered_twice(tmp_path):
    root = write(tmp_path / "data", DEEP, **GDAL)
    for bands in [(1, 2, 3), (5, 3, 2)]:
        dataset = read_dataset("mine", root, bands=bands)
        ((tile,),) = write_tiles(dataset.samples, root, tmp_path, silent, dataset.pixels)
        assert np.array_equal(
            read_image(tmp_path / tile.path, dataset.pixels)[..., ::-1], BANDS[..., np.array(bands) - 1]
        )


@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "tile": (16, 16)}, {"rowsperstrip": 4}])
def test_a_truncated_satellite_tiff_is_found(tmp_path, options):
    file = write(tmp_path, DEEP, **GDAL, **options) / "0.tif"
    with pytest.raises(BadImage):
        inspect_image(put(file, file.read_bytes()[:-200]))
