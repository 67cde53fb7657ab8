"""Describe the published datasets that are known by name: the five that the papers use, and a few more."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Mirror:
    """An address from which a dataset's archive can be downloaded."""

    url: str
    checksum: str


@dataclass(frozen=True, kw_only=True)
class KnownDataset:
    """A published dataset: its credit, its layout, its classes and the size of a complete copy."""

    title: str
    credit: str
    terms: str
    home: str
    format: str  # The original release's format. It is preferred when converted copies lie beside it.
    # Patterns for the release's own folders, which are preferred to a converted copy's.
    image_folders: str
    label_folders: str = ""
    classes: tuple[str, ...]
    aliases: dict[str, str] = field(default_factory=dict)  # Other names for its classes.
    labelled_images: range  # How many a complete copy has.
    least_objects: int = 0  # No known release has fewer.
    papers_images: int | None = None
    papers_objects: int | None = None
    reports_on_test: bool = False  # Its own protocol trains on train and val, and scores on test.
    tiled: bool = False  # Its images are cut into tiles.
    mirror: Mirror | None = None


NWPU = KnownDataset(
    title="NWPU VHR-10",
    credit="Cheng, Han, Zhou and Guo, ISPRS JPRS 98, 2014",
    terms="CC BY-NC 4.0: credit the authors, no commercial use",
    home="https://gcheng-nwpu.github.io/#Datasets",
    format="NWPU text",
    image_folders="positive",
    classes=(
        "airplane", "ship", "storage tank", "baseball diamond", "tennis court",
        "basketball court", "ground track field", "harbor", "bridge", "vehicle",
    ),
    aliases={"aeroplane": "airplane", "baseball field": "baseball diamond", "harbour": "harbor"},
    labelled_images=range(800, 801),
    least_objects=3_651,
    papers_images=800,
    papers_objects=3_651,
    mirror=Mirror(
        url="https://huggingface.co/datasets/isaaccorley/vhr10/resolve/"
        "60ecc4be33609184e2224606858cd00b7daba8df/NWPU%20VHR-10%20dataset.zip",
        checksum="md5:6add6751469c12dd8c8d6223064c6c4d",
    ),
)  # fmt: skip

DIOR = KnownDataset(
    title="DIOR",
    credit="Li, Wan, Cheng, Meng and Han, ISPRS JPRS 159, 2020",
    terms="CC BY-NC 4.0: credit the authors, no commercial use",
    home="https://gcheng-nwpu.github.io/#Datasets",
    format="Pascal VOC",
    image_folders="JPEGImages-(trainval|test)",
    label_folders="Bounding.Boxes",
    classes=(
        "airplane", "airport", "baseballfield", "basketballcourt", "bridge", "chimney", "dam",
        "Expressway-Service-area", "Expressway-toll-station", "golffield", "groundtrackfield", "harbor",
        "overpass", "ship", "stadium", "storagetank", "tenniscourt", "trainstation", "vehicle", "windmill",
    ),
    aliases={"golf course": "golffield", "expressway toll gate": "Expressway-toll-station", "harbour": "harbor"},
    labelled_images=range(23_463, 23_464),
    least_objects=192_400,
    papers_images=23_463,
    papers_objects=192_472,
    reports_on_test=True,
)  # fmt: skip

DOTA = KnownDataset(
    title="DOTA-v1.5",
    credit="Xia et al., CVPR 2018",
    terms="academic use only",
    home="https://captain-whu.github.io/DOTA/dataset.html",
    format="DOTA text",
    image_folders="images",
    classes=(
        "plane", "ship", "storage-tank", "baseball-diamond", "tennis-court", "basketball-court",
        "ground-track-field", "harbor", "bridge", "large-vehicle", "small-vehicle", "helicopter",
        "roundabout", "soccer-ball-field", "swimming-pool", "container-crane",
    ),
    labelled_images=range(1_869, 1_870),  # 1,411 training and 458 validation images; the test labels are withheld.
    papers_objects=403_318,
    tiled=True,
)  # fmt: skip

HRSC = KnownDataset(
    title="HRSC2016",
    credit="Liu, Yuan, Weng and Yang, ICPRAM 2017",
    terms="research use only",
    home="its authors (Liu, Yuan, Weng and Yang, ICPRAM 2017)",
    format="HRSC XML",
    image_folders="AllImages",
    classes=("ship",),
    labelled_images=range(1_061, 1_681),  # Copies differ in how many images without ships they keep.
    papers_images=1_071,
    reports_on_test=True,
)

RSOD = KnownDataset(
    title="RSOD",
    credit="Long, Gong, Xiao and Liu, IEEE TGRS 55(5), 2017",
    terms="no licence stated",
    home="https://github.com/RSIA-LIESMARS-WHU/RSOD-Dataset-",
    format="Pascal VOC",
    image_folders="JPEGImages",
    label_folders="Annotation/(xml|labels)",
    classes=("aircraft", "oiltank", "overpass", "playground"),
    labelled_images=range(936, 977),  # 40 of the 976 images are reported to have no annotation.
)

SSDD = KnownDataset(
    title="SSDD",
    credit="Zhang et al., Remote Sensing 13(18), 2021",
    terms="Apache-2.0",
    home="https://github.com/TianwenZhang0825/Official-SSDD",
    format="Pascal VOC",
    image_folders="/JPEGImages$",
    label_folders="/Annotations$",
    classes=("ship",),
    labelled_images=range(1_160, 1_161),
    reports_on_test=True,
)

VISDRONE = KnownDataset(
    title="VisDrone2019-DET",
    credit="Zhu et al., arXiv 1804.07437",
    terms="research use only",
    home="https://github.com/VisDrone/VisDrone-Dataset",
    format="VisDrone text",
    image_folders="DET-[^/]*/images",
    classes=(
        "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor",
    ),
    labelled_images=range(7_019, 8_630),  # 6,471 for training and 548 for validation, with or without test-dev's 1,610.
)  # fmt: skip

# Its images come in pairs, with labels for each. One split reads one kind.
DRONEVEHICLE = KnownDataset(
    title="DroneVehicle (RGB)",
    credit="Sun, Cao, Zhu and Hu, IEEE TCSVT, 2022",
    terms="no licence stated",
    home="https://github.com/VisDrone/DroneVehicle",
    format="Pascal VOC",
    image_folders="img$",
    label_folders="label$",
    classes=("car", "truck", "bus", "van", "freight car"),
    aliases={"feright car": "freight car", "feright": "freight car", "truvk": "truck"},  # As its files spell them.
    labelled_images=range(28_400, 28_440),  # It has 28,439, of which a few are reported to be truncated.
)
DRONEVEHICLE_IR = replace(DRONEVEHICLE, title="DroneVehicle (infrared)", image_folders="imgr$", label_folders="labelr$")

KNOWN = {"dior": DIOR, "nwpu": NWPU, "dota": DOTA, "hrsc": HRSC, "rsod": RSOD, "ssdd": SSDD, "visdrone": VISDRONE}
KNOWN |= {"dronevehicle": DRONEVEHICLE, "dronevehicle-ir": DRONEVEHICLE_IR}
