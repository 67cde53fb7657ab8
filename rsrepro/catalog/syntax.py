"""Find the part of a Python file that a class needs, and describe it alike on every version of Python."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)

# With any of these, code can reach a definition without writing its name.
_LOOKUP_FUNCTIONS = {"__import__", "eval", "globals", "locals"}
_LOOKUP_WORDS = {
    *("__globals__", "__init_subclass__", "__module__", "__subclasses__", "f_globals", "f_locals", "metaclass"),
    *("getmembers", "getmodule", "import_module", "locate", "resolve_name"),
}


def whole_code(source: str) -> ast.Module:
    """Parse a file, and drop its docstrings and its `__main__` section."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.copy_location(ast.Pass(), node.body[0])]
    return ast.Module([statement for statement in tree.body if not _is_main(statement)], type_ignores=[])


def needed_code(source: str, attribute: str | None, is_own: Callable[[str], bool] = lambda name: False) -> ast.Module:
    """Return `whole_code` without the definitions and imports that `attribute` never names. None keeps them all.

    `is_own` tells whether a top-level module is the user's. An unused `import` of such a module is kept, since it is
    there for its side effect, such as filling a registry.
    """
    statements = [single for statement in whole_code(source).body for single in _split(statement)]
    if attribute is None:
        return ast.Module(statements, type_ignores=[])
    mentioned, wanted = _names_in(statements), {attribute}
    for statement in statements:
        if isinstance(statement, ast.Import) and not _defines(statement) & mentioned:
            top_level = statement.names[0].name.partition(".")[0]
            if is_own(top_level):
                wanted |= _defines(statement)
    while True:
        kept = [statement for statement in statements if not _defines(statement) or _defines(statement) & wanted]
        if (used := _names_in(kept)) <= wanted:
            return ast.Module(kept, type_ignores=[])
        wanted |= used


def looks_up_names(code: ast.Module) -> bool:
    """Tell whether code may find a definition without naming it: by text, or through a parent class."""
    for node in ast.walk(code):
        match node:
            case ast.Name(id=name) if name in _LOOKUP_FUNCTIONS:
                return True
            case ast.Call(func=ast.Name(id="vars" | "dir"), args=[]):
                return True
            case ast.Subscript(value=ast.Attribute(attr="modules")) | ast.Attribute(ast.Name(id="sys"), "modules"):
                return True
            case ast.ImportFrom(module="sys", names=names) if any(each.name == "modules" for each in names):
                return True
            case ast.Attribute(attr=word) | ast.FunctionDef(name=word) | ast.keyword(arg=word) | ast.alias(name=word):
                if word in _LOOKUP_WORDS:
                    return True
    return False


def acts_on_loading(statement: ast.stmt) -> bool:
    """Tell whether a statement may do more than bind a name when its file is loaded, such as fill a registry."""
    match statement:
        case ast.ClassDef(decorator_list=[], body=body, keywords=keywords):
            methods = [each for each in body if isinstance(each, ast.FunctionDef)]
            has_hook = keywords or any(method.name == "__init_subclass__" for method in methods)
            return bool(has_hook) or any(acts_on_loading(each) for each in body if each not in methods)
        case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()) | ast.Expr(value=ast.Constant()):
            return False
        case ast.FunctionDef(decorator_list=[]) | ast.Import() | ast.ImportFrom() | ast.Pass():
            return False
    return True


def bound_names(source: str, *, definitions: bool = False) -> set[str]:
    """Return the top-level names that a file defines and, unless `definitions` is set, those that it imports."""
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.ImportFrom) and not definitions:
            names |= {alias.asname or alias.name for alias in node.names}
    return names


def exports(source: str) -> Sequence[str] | None:
    """Return a file's `__all__`, or None if it has none that is written out."""
    for node in ast.parse(source).body:
        match node:
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=names) | ast.Tuple(elts=names)):
                return [str(name.value) for name in names if isinstance(name, ast.Constant)]
    return None


def numbered_names(code: ast.Module, helpers: Sequence[ast.Module], meaningful: Collection[str]) -> dict[str, str]:
    """Give a number to each class and function that can safely be renamed, so that renaming it changes no outline.

    A name is kept if the code's behaviour could depend on it: it is among the `meaningful`, or it also appears in a
    string, an attribute or a parameter. All names are kept if the code looks names up, or reads `__name__`.
    """
    words = {word for tree in (code, *helpers) for word in _other_words(tree)}
    if words & {"__name__", "__qualname__"} or any(map(looks_up_names, (code, *helpers))):
        return {}
    names = dict.fromkeys(node.name for node in code.body if isinstance(node, _DEFINITIONS))
    return {name: f"#{number}" for number, name in enumerate(names) if name not in words and name not in meaningful}


def outline(node: object, names: Mapping[str, str] | None = None) -> object:
    """Turn syntax into JSON-like content, with some `names` replaced.

    Unlike `ast.dump`, it omits the empty fields that each Python adds, and the ways in which each cuts up an f-string.
    """
    if isinstance(node, ast.FormattedValue) and isinstance(node.format_spec, ast.Constant):
        node = ast.FormattedValue(node.value, node.conversion, ast.JoinedStr([node.format_spec]))
    if isinstance(node, ast.JoinedStr):
        node = ast.JoinedStr(list(_joined_text(node.values)))
    if isinstance(node, ast.AST):
        fields = {key: value for key, value in ast.iter_fields(node) if value is not None and value != []}
        if names and isinstance(node, (ast.Name, *_DEFINITIONS)):
            key = "id" if isinstance(node, ast.Name) else "name"
            fields[key] = names.get(fields[key], fields[key])
        fields.pop("kind", None)  # The u of u"text".
        return [type(node).__name__, {key: outline(value, names) for key, value in fields.items()}]
    return [outline(item, names) for item in node] if isinstance(node, list) else ascii(node)


def _joined_text(parts: Sequence[ast.expr]) -> Iterator[ast.expr]:
    """Join an f-string's neighbouring pieces of text, and drop the empty ones."""
    for is_text, group in groupby(parts, key=lambda part: isinstance(part, ast.Constant)):
        if not is_text:
            yield from group
        elif text := "".join(str(vars(part)["value"]) for part in group):
            yield ast.Constant(text)


def _other_words(code: ast.Module) -> Iterator[str]:
    """Yield the words of some code, apart from its variables and the names of its top-level definitions."""
    for node in ast.walk(code):
        if not isinstance(node, ast.Name) and not (isinstance(node, _DEFINITIONS) and node in code.body):
            for _, value in ast.iter_fields(node):
                for text in value if isinstance(value, list) else [value]:
                    yield from re.findall(r"\w+", text) if isinstance(text, str) else ()


def _names_in(statements: Sequence[ast.stmt]) -> set[str]:
    return {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _is_main(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.If)
        and not statement.orelse
        and ast.unparse(statement.test) == "__name__ == '__main__'"
    )


def _split(statement: ast.stmt) -> list[ast.stmt]:
    """Return one statement for each name that an import brings in."""
    if isinstance(statement, ast.Import):
        return [ast.copy_location(ast.Import([alias]), statement) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        module, level = statement.module, statement.level
        return [ast.copy_location(ast.ImportFrom(module, [alias], level), statement) for alias in statement.names]
    return [statement]


def _defines(statement: ast.stmt) -> set[str]:
    """Return the names that a statement binds, if that is all it does. Any other statement may matter."""
    match statement:
        case ast.ClassDef(name=name, decorator_list=decorators) | ast.FunctionDef(name=name, decorator_list=decorators):
            return set() if decorators else {name}  # A decorator may enter it in a registry.
        case ast.ImportFrom(module="__future__") | ast.ImportFrom(names=[ast.alias(name="*")]):
            return set()
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return {alias.asname or alias.name.partition(".")[0]}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return set() if any(isinstance(node, ast.Call) for node in ast.walk(statement)) else {name}
    return set()
