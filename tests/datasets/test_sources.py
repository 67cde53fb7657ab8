import hashlib
import io
import os
import shutil
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from rsrepro.datasets import archives
from rsrepro.datasets.archives import unpack
from rsrepro.datasets.known import KNOWN, NWPU, Mirror
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.sources import locate
from rsrepro.errors import UserError
from rsrepro.splits.make import make_split
from rsrepro.utils import silent
from rsrepro.workspace import Workspace
from tests.datasets import layouts
from tests.datasets.layouts import NWPU_CLASSES, make_scenes, put, refusal, write_coco, write_nwpu, write_voc


@pytest.fixture
def workspace(tmp_path):
    return Workspace.open(tmp_path / "work", create=True)


@pytest.fixture
def nwpu(tmp_path):
    return write_nwpu(tmp_path / "datasets/NWPU VHR-10 dataset", make_scenes(NWPU_CLASSES[:2], 10))


def test_without_a_source_the_data_folder_is_searched(tmp_path, workspace, nwpu, monkeypatch):
    monkeypatch.delenv("RSREPRO_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    assert make_split(workspace, "NWPU").split.root == nwpu
    monkeypatch.setenv("RSREPRO_DATA", str(tmp_path / "elsewhere"))
    with pytest.raises(UserError, match=r"(?s)Found no nwpu under .*elsewhere.*gcheng-nwpu.*--download"):
        make_split(workspace, "nwpu")
    shutil.make_archive(tmp_path / "elsewhere/nwpu", "zip", nwpu)
    assert make_split(workspace, "nwpu").split.info.train_images == 7


@pytest.mark.parametrize("with_folder", [True, False])
@pytest.mark.parametrize(
    ("layout", "zipped", "source"),
    [
        ("voc", ["JPEGImages"], ""),
        ("voc", ["Annotations"], ""),
        ("yolo", ["images"], ""),
        ("yolo", ["images/train", "images/val"], "data.yaml"),
        ("yolo", ["images", "labels"], "data.yaml"),
        ("coco", ["train2017", "val2017"], ""),
        ("coco", ["train2017", "val2017"], "annotations/instances_train2017.json"),
    ],
)
def test_archives_are_read_with_the_files_beside_them(tmp_path, layout, zipped, source, with_folder):
    root, scenes = tmp_path / "data", make_scenes(["ship"], 6)
    write_voc(root, scenes) if layout == "voc" else getattr(layouts, f"write_{layout}")(root, scenes, ["ship"])
    put(root / "preview.jpg", scenes[0].jpeg())
    expected = read_dataset("mine", root / source)
    for folder in (root / name for name in zipped):
        shutil.make_archive(folder, "zip", *((folder.parent, folder.name) if with_folder else (folder,)))
        shutil.rmtree(folder)
    before = sorted(root.rglob("*"))
    dataset = read_dataset("mine", locate("mine", root / source, tmp_path / "work", silent))
    assert (layouts.as_read(dataset), dataset.parts) == (layouts.as_read(expected), expected.parts)
    assert sorted(root.rglob("*")) == before


def tar_with(path, name, **fields):
    with tarfile.open(path, "w") as tar:
        member = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(member, field, value)
        tar.addfile(member, io.BytesIO())
    return path


@pytest.mark.parametrize("name", ["../../../escaped.txt", "a\\..\\..\\..\\..\\escaped.txt", "{tmp}/escaped.txt", "C:e"])
def test_archive_paths_cannot_reach_outside(tmp_path, name):
    name = name.format(tmp=tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "x")
    for path in (tmp_path / "a.zip", tar_with(tmp_path / "a.tar", name)):
        with pytest.raises(UserError, match="points outside"):
            unpack([path], tmp_path / "out", silent)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "a.zip", "out"]


def test_archive_links_cannot_reach_outside(tmp_path):
    outside = put(tmp_path / "outside.txt", "private")
    archive = tar_with(tmp_path / "a.tar", "001.txt", type=tarfile.SYMTYPE, linkname=str(outside))
    with pytest.raises(UserError, match="points outside"):
        unpack([archive], tmp_path / "out", silent)


def test_an_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.bmp", bytes(3 * 10**6))
    with pytest.raises(UserError, match="more than its limit"):
        unpack([tmp_path / "a.zip"], tmp_path / "out", silent)
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_a_truncated_archive_is_refused(tmp_path, workspace, nwpu, kind):
    archive = tmp_path / shutil.make_archive(tmp_path / "a", kind, nwpu)
    put(archive, archive.read_bytes()[: archive.stat().st_size // 2 + 100])
    with pytest.raises(UserError, match=r"Cannot unpack|complete zip or tar"):
        make_split(workspace, "nwpu", archive)


def zip_named(path, name):
    """The name is stored without the flag that declares UTF-8."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("@" * len(name), "x")
    return put(path, path.read_bytes().replace(b"@" * len(name), name))


def test_a_zips_names_are_utf8_or_refused(tmp_path):
    folder = unpack([zip_named(tmp_path / "mac.zip", "港口.txt".encode())], tmp_path / "out", silent)
    assert [path.name for path in folder.iterdir()] == ["港口.txt"]
    with pytest.raises(UserError, match=r"not UTF-8, such as \\xb8.*--metadata-encoding"):
        unpack([zip_named(tmp_path / "windows.zip", "港口.txt".encode("gbk"))], tmp_path / "out", silent)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems store no such names.")
@pytest.mark.parametrize("where", ["file", "folder", "source", "unmatched"])
def test_file_names_that_are_not_utf8_are_refused_at_once(tmp_path, where):
    bad, scenes = os.fsdecode("飞机".encode("gbk")), make_scenes(["ship"], 4)
    if where == "unmatched":
        write_coco(tmp_path, scenes, ["ship"])
        (tmp_path / "train2017/001.jpg").rename(tmp_path / f"train2017/{bad}.jpg")
    else:
        write_voc(
            tmp_path if where == "file" else tmp_path / bad, [replace(scenes[0], stem=bad if where == "file" else "a")]
        )
    message = refusal(tmp_path / bad if where == "source" else tmp_path)
    assert "\\xb7" in message.encode().decode()
    assert "is not UTF-8" in message


@pytest.fixture
def mirror(tmp_path, nwpu, monkeypatch):
    """NWPU's mirror, moved to a server of the test's own on the loopback address."""
    archive = tmp_path / shutil.make_archive(tmp_path / "served/nwpu", "zip", nwpu.parent)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive.parent))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksum = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
    local = Mirror(url=f"http://127.0.0.1:{server.server_port}/nwpu.zip", checksum=checksum)
    monkeypatch.setitem(KNOWN, "nwpu", replace(NWPU, mirror=local))
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "127.0.0.1")
    yield archive
    server.shutdown()
    server.server_close()


def test_a_download_gives_the_same_split_and_is_fetched_once(workspace, nwpu, mirror):
    progress = []
    made = make_split(workspace, "nwpu", download=True, on_progress=lambda *report: progress.append(report))
    assert made.split.info.id == make_split(workspace, "nwpu", nwpu).split.info.id
    kilobytes = mirror.stat().st_size // 1000
    assert ("Downloading nwpu (kB)", kilobytes, kilobytes) in progress
    mirror.unlink()
    assert make_split(workspace, "nwpu", download=True).split.info.id == made.split.info.id


def test_a_download_shows_the_terms(workspace, mirror, capsys):
    from rsrepro.cli.data import split

    split("nwpu", download=True, workspace=workspace.root)
    assert "Terms: CC BY-NC 4.0" in capsys.readouterr().out


def test_a_failed_download_is_explained_and_leaves_nothing(workspace, mirror):
    put(mirror, b"a login page")
    with pytest.raises(UserError, match="does not have the checksum"):
        make_split(workspace, "nwpu", download=True)
    mirror.unlink()
    with pytest.raises(UserError, match="404"):
        make_split(workspace, "nwpu", download=True)
    assert not any((workspace.root / "datasets").iterdir())


def test_a_dataset_without_a_mirror_says_where_to_get_it(workspace):
    with pytest.raises(UserError, match="Get DIOR from"):
        make_split(workspace, "dior", download=True)
