"""Find a dataset's folder from what the user typed, unpacking or downloading it if need be."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rsrepro.datasets.archives import ARCHIVE_SUFFIXES, unpack, unpack_in_place
from rsrepro.datasets.files import IMAGE_SUFFIXES, is_system_file, name_key, walk
from rsrepro.datasets.formats.choose import is_label_file
from rsrepro.datasets.formats.recognise import find_coco_files, find_label_folders
from rsrepro.datasets.formats.yolo import find_yaml_files
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.read import tree_around
from rsrepro.errors import UserError
from rsrepro.utils import OnProgress

_STRAY_IMAGES = 3  # A download may come with a few previews beside its archives.


def locate(dataset: str, source: Path | None, unpack_under: Path, on_progress: OnProgress) -> Path:
    """Find a dataset, and unpack it if it is in archives.

    Args:
        dataset: The dataset's name.
        source: A folder, an archive or a label file. None looks under $RSREPRO_DATA, or else ./datasets.
        unpack_under: The folder that receives unpacked archives.
        on_progress: Called as unpacking advances.

    Returns:
        A folder or a label file for `read_dataset`.
    """
    source = _find_in_data_folder(dataset) if source is None else source.expanduser()
    if not source.exists():
        raise UserError(f"The source {source} does not exist.{_where_to_get(dataset)}")
    if source.is_dir():
        source = _step_into(dataset, source)
    if not source.is_dir() and not is_label_file(source):
        return _step_into(dataset, unpack([source], unpack_under, on_progress))
    tree = tree_around(source.absolute())
    if not (archives := tree.files(ARCHIVE_SUFFIXES)):
        return source
    has_images = len(tree.files(IMAGE_SUFFIXES)) > _STRAY_IMAGES
    has_labels = bool(find_label_folders(tree) or find_coco_files(tree))
    has_yaml = not source.is_dir() or bool(find_yaml_files(tree))
    # A YAML may name data that lies elsewhere, so then only archives that are named as its parts are taken.
    is_part = any(re.search("(?i)image|label", archive.name) for archive in archives)
    if (has_images and has_labels) or (has_yaml and not has_labels and not is_part):
        return source
    if not (has_images or has_labels or has_yaml):  # A download that is still in its several archives.
        return unpack(archives, unpack_under, on_progress)
    return unpack_in_place(tree, unpack_under, on_progress) / source.absolute().relative_to(tree.top)


def download(dataset: str, folder: Path, on_progress: OnProgress) -> Path:
    """Download a dataset's archive and return its path. An intact copy in `folder` is not fetched again."""
    import pooch

    known = KNOWN.get(dataset)
    if not known or not (mirror := known.mirror):
        available = ", ".join(name for name, other in KNOWN.items() if other.mirror)
        advice = f"Get {known.title} from {known.home} and give" if known else "Give"
        raise UserError(f"--download works for {available} only. {advice} its folder with --source.")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(
        progressbar=_DownloadProgress(f"Downloading {dataset} (kB)", on_progress), timeout=60
    )
    try:
        return Path(pooch.retrieve(mirror.url, mirror.checksum, f"{dataset}.zip", folder, downloader=downloader))
    except OSError as error:
        cause = str(error)
    except ValueError:
        cause = f"what arrived does not have the checksum {mirror.checksum}, and was deleted"
    raise UserError(
        f"Could not download {mirror.url}: {cause}\nTry again, or get it from {known.home} and give it with --source."
    )


def _find_in_data_folder(dataset: str) -> Path:
    folder = Path(os.environ.get("RSREPRO_DATA") or "datasets").expanduser().absolute()
    found = _named_after(dataset, folder) if folder.is_dir() else []
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise UserError(f"{folder} holds several candidates for {dataset}: {names}. Choose one with --source.")
    if not found:
        raise UserError(
            f"Found no {dataset} under {folder}. Give its folder with --source, or set RSREPRO_DATA."
            + (_where_to_get(dataset) or f" The known datasets are {', '.join(KNOWN)}.")
        )
    return found[0]


def _step_into(dataset: str, folder: Path) -> Path:
    """Step into the dataset when given a folder that also holds others."""
    if dataset in KNOWN and dataset not in name_key(folder.absolute().name):
        found = _named_after(dataset, folder)
        # Labels alone also come under such names, as DOTA-v1.5_train does.
        if len(found) == 1 and found[0].is_dir() and _holds(found[0], IMAGE_SUFFIXES):
            beside = [path for path in folder.iterdir() if name_key(path.name) in ("annotations", "labels", "labeltxt")]
            return folder if beside else found[0]
    return folder


def _named_after(dataset: str, folder: Path) -> list[Path]:
    """Prefer folders to archives, and the exact name to a longer one such as "NWPU VHR-10 dataset"."""
    children = sorted(path for path in folder.iterdir() if not is_system_file(path.name))
    folders = [path for path in children if path.is_dir()]
    archives = [path for path in children if _is_archive(path.name)]
    for paths in (folders, archives):
        keys = {path: name_key(path.name if paths is folders else path.name.partition(".")[0]) for path in paths}
        exact = [path for path in paths if keys[path] == name_key(dataset)]
        longer = [path for path in paths if dataset in KNOWN and keys[path].startswith(dataset)]
        if exact or longer:
            return exact or longer
    return []


def _holds(top: Path, suffixes: tuple[str, ...]) -> bool:
    return any(name.lower().endswith(suffixes) for _, names in walk(top) for name in names)


def _is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def _where_to_get(dataset: str) -> str:
    if not (known := KNOWN.get(dataset)):
        return ""
    download = f", or run: rsrepro split {dataset} --download" if known.mirror else ""
    return f"\n{known.title} is available from {known.home}{download}"


@dataclass
class _DownloadProgress:
    """The part of tqdm's interface that pooch uses."""

    task: str
    on_progress: OnProgress
    total: int = 0
    done: int = 0

    def update(self, size: int) -> None:
        self.done += size
        self.on_progress(self.task, self.done // 1000, max(self.total, self.done) // 1000)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass
