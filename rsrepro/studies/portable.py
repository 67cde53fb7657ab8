"""Rewrite a study and its files for somebody else: without comments, unused code or any path of this machine."""

import ast
import io
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from rsrepro.catalog.fork import fork_around, fork_package, scaled_file
from rsrepro.catalog.names import split_name
from rsrepro.catalog.spec import ForkYaml, ModelSpec, UserYaml
from rsrepro.catalog.syntax import needed_code, whole_code
from rsrepro.catalog.user_code import UserCode, shown_path
from rsrepro.errors import UserError
from rsrepro.studies.study import Study
from rsrepro.yaml_reader import Unquoted, parse_yaml, read_yaml

# What stands under these keys may mention a file, and does not name a model.
_PROSE = {"title", "citation", "notes", "label", "baseline_label", "heading", "captions", "quoted", "recipe", "modules"}


@dataclass
class PortableStudy:
    """A study's files, by their paths in the folder that is to hold them."""

    files: dict[str, bytes] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # What each file, or each fork's folder, discloses.
    weights: tuple[str, Path] | None = None  # The pretrained weights' path there, and here.

    def add(self, path: PurePosixPath | str, content: bytes, description: str = "") -> None:
        if self.files.setdefault(str(path), content) != content:
            raise UserError(f"Two different files of the study would both be exported as {path}. Rename one.")
        if description:
            self.contents[str(path)] = description


def portable_study(file: Path, forms: Sequence[Study], trained: Iterable[ModelSpec], reads: Path) -> PortableStudy:
    """Gather a study's file as STUDY.yaml, and what its rows use.

    Args:
        file: The study's file.
        forms: What was read from it, as a test, a screen or a confirmation.
        trained: The models of its runs, which know the data files that their code reads.
        reads: The folder in which the workspace keeps those.
    """
    models = {name: model for form in forms for name, model in form.models.items()}
    study = forms[0].model_copy(update={"models": models, "custom": sum((form.custom for form in forms), ())})
    packer = _Packer(file.resolve().parent, study)
    for model in trained:
        packer.add_data_files(model, reads)
    packer.portable.add(f"{study.name}.yaml", _yaml(packer.rewritten(read_yaml(file))), "the study")
    return packer.portable


class _Packer:
    def __init__(self, folder: Path, study: Study) -> None:
        self.portable, self._folder, self._study = PortableStudy(), folder, study
        self._outside: dict[Path, str] = {}  # A neutral name for each folder that lies outside the study's.
        self._code: dict[Path, PurePosixPath] = {}
        self._forks = {part.package: part for part in study.custom if isinstance(part, ForkYaml) and part.package}
        for fork in self._forks.values():
            self._add_fork(fork)
        self._add_code(ModelSpec(name="", custom=study.custom).user_code())

    def rewritten(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return the content of the study's file, with the new path of each file."""
        content = self._with_models(content)
        modules = content.get("modules")
        for module in modules.values() if isinstance(modules, dict) else ():
            if isinstance(module, dict) and module.get("file"):
                module["file"] = Unquoted(self._code[self._path(module["file"])])
        given = content.pop("code", None) or []
        given = [self._path(name) for name in ([given] if isinstance(given, str) else given)]
        if used := [Unquoted(place) for path, place in self._code.items() if {path, path.parent} & set(given)]:
            content["code"] = used
        if not content.get("fork") and (implied := next(filter(None, map(fork_around, given)), None)):
            content["fork"] = str(implied)
        for holder in (content, *(row for row in content.get("rows") or () if isinstance(row, dict))):
            if (name := holder.pop("fork", "")) and (fork := self._forks.get(fork_package(self._path(name)))):
                holder["fork"] = Unquoted(fork.fork_name)
        if weights := self._study.models[self._study.baseline].weights:
            assert weights.path
            self.portable.weights = f"weights/{weights.file_name}", weights.path
            content["weights"] = Unquoted(f"weights/{weights.file_name.partition('/')[0]}")
        return content

    def add_data_files(self, model: ModelSpec, reads: Path) -> None:
        """Add the files that a model's code reads. Environment variables may hold secrets, so they are left out."""
        today = self._study.models.get(model.name)
        code = [each.locations.file.resolve() for each in (today.user_code() if today else ()) if each.locations.file]
        for name, sha256 in model.observed.files.items() if model.observed else ():
            if (reads / sha256).is_file() or sha256 == "present":
                beside = (self._code[file].parent for file in code if (file.parent / name).exists())
                content = b"" if sha256 == "present" else (reads / sha256).read_bytes()
                self.portable.add(next(beside, PurePosixPath()) / name, content, "data that the code reads")

    def _path(self, text: str) -> Path:
        return (self._folder / Path(text.replace("\\", "/")).expanduser()).resolve()

    def _place(self, path: Path, levels: int = 0) -> PurePosixPath:
        """Choose a file's new path. A file outside the study's folder keeps only the last `levels` of its folders."""
        top = path.parents[min(levels, len(path.parents) - 1)]
        if top.is_relative_to(self._folder):
            return PurePosixPath(path.relative_to(self._folder).as_posix())
        name = self._outside.setdefault(top, f"code-{len(self._outside) + 1}" if self._outside else "code")
        return PurePosixPath(name, path.relative_to(top).as_posix())

    def _add_code(self, codes: list[UserCode]) -> None:
        by_file: dict[Path, list[UserCode]] = {}
        for code in codes:
            assert code.locations.file
            by_file.setdefault(code.locations.file.resolve(), []).append(code)
        trees, helpers = {}, {}
        for file, used in by_file.items():
            levels = max((shown_path(key).count("../") for code in used for key in code.helpers), default=0)
            place = self._code[file] = self._place(file, levels)
            needed = {(each.lineno, ast.dump(each)) for code in used for each in code.needed().body}
            whole = needed_code(used[0].source, None).body
            trees[place] = ast.Module([each for each in whole if (each.lineno, ast.dump(each)) in needed], [])
            for code in used:
                for key, source in code.helpers.items():
                    # An import by its absolute name is looked for beside the file, and then in the study's folder.
                    is_beside = key.startswith("_/") or code.locations.helpers[key] == file.parent / key
                    path = os.path.normpath(place.parent / shown_path(key) if is_beside else key)
                    helpers[PurePosixPath(Path(path).as_posix())] = whole_code(source)
        # An imported file is run whole, and so all of it is in its runs' ids.
        for place, tree in (trees | helpers).items():
            names = [each.name for each in tree.body if isinstance(each, ast.ClassDef | ast.FunctionDef)]
            self.portable.add(place, f"{ast.unparse(tree)}\n".encode(), ", ".join(names) or "no class or function")

    def _add_fork(self, fork: ForkYaml) -> None:
        assert fork.packed
        with zipfile.ZipFile(io.BytesIO(fork.packed)) as archive:
            for name in archive.namelist():
                self.portable.add(f"{fork.fork_name}/{name}", archive.read(name))
            whole = (
                f"the whole fork, with its comments and any modules that no row uses ({len(archive.namelist())} files)"
            )
        self.portable.contents[f"{fork.fork_name}/"] = whole

    def _with_models(self, content: Any, under: str = "") -> Any:
        """Add each model file that the study names anywhere, and name it by its new path."""
        if under in _PROSE:
            return content
        if isinstance(content, dict):
            labelled = under in ("labels", "compare")
            return {self._with_models(k): self._with_models(v, "label" if labelled else k) for k, v in content.items()}
        if isinstance(content, list):
            return [self._with_models(item) for item in content]
        if not isinstance(content, str) or ".y" not in content.lower():
            return content
        words = split_name(content, self._folder)
        moved = [self._add_model_file(word) if word.lower().endswith((".yaml", ".yml")) else word for word in words]
        return content if moved == words else Unquoted("+".join(moved))

    def _add_model_file(self, reference: str) -> str:
        path = self._folder / Path(reference).expanduser()
        forks = [part for part in self._study.custom if isinstance(part, ForkYaml) and part.file_name == path.name]
        if not (found := scaled_file(path)):
            for fork in forks:  # The study gives only its name, and the file is in the fork.
                self._add_yaml(f"{fork.fork_name}/ultralytics/cfg/models/{path.name}", fork.text.encode())
            return reference
        file = found.parent.resolve() / found.name
        if around := self._forks.get(fork_around(file) or Path()):
            assert around.package
            in_package = file.is_relative_to(around.package)
            inner = Path("ultralytics", file.relative_to(around.package)) if in_package else Path(file.name)
            place = PurePosixPath(around.fork_name, inner.as_posix())
        elif forks or any(isinstance(part, UserYaml) for part in self._study.custom):
            place = self._place(file)
        else:
            return reference
        self._add_yaml(str(place), file.read_bytes())
        return str(place.with_name(path.name))

    def _add_yaml(self, place: str, content: bytes) -> None:
        if place not in self.portable.files or place in self.portable.contents:  # Otherwise it is a fork's file.
            self.portable.add(place, _yaml(parse_yaml(content, unique_keys=False)), "a model file")


class _Dumper(yaml.SafeDumper):
    """Writes text with quotes exactly where it had them, since they decide whether 1 is a number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return self.DEFAULT_SCALAR_TAG if kind is yaml.ScalarNode else super().resolve(kind, value, implicit)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    dict, lambda dumper, mapping: dumper.represent_dict({Unquoted(k): v for k, v in mapping.items()})
)
_Dumper.add_representer(Unquoted, lambda dumper, text: dumper.represent_str(str(text)))
_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar(dumper.DEFAULT_SCALAR_TAG, text, '"'))


def _yaml(content: dict[str, Any]) -> bytes:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None).encode()
