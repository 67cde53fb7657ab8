import pytest

from rsrepro.catalog.yaml_config import read_config
from rsrepro.errors import UserError
from rsrepro.yaml_reader import BadYaml, parse_yaml, typed

NETWORK = "backbone:\n  - [-1, 1, Conv, [16, 3, 2]]\nhead:\n  - [[-1], 1, Detect, [nc]]\n"


def multiplied(first, form):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{i}: &a{i} " + form % ", ".join([f"*a{i - 1}"] * 10) for i in range(1, 10))]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (multiplied("[1, 1]", "[%s]"), "aliases written out"),
        (multiplied("[]", "[%s]"), "aliases written out"),
        (multiplied("{k: 1}", "{<<: [%s]}"), "aliases written out"),
        (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 100}]", "aliases written out"),
        ("a: &a [1, *a]", r"\*a before or inside"),
        ("a: &a {<<: *a}", r"\*a before or inside"),
        ("a: " + "[" * 10**6, "nest"),
        ("a: " + "[" * 51 + "]" * 51, "50 levels"),
        ("a0: &a0 1\n" + "\n".join(f"a{i + 1}: &a{i + 1} [*a{i}]" for i in range(60)), "50 levels"),
        ("#" * 2**23, "larger than 4 MB"),
        ("a: {<<: 3}", "merge key"),
        ("a: !include b.yaml", "the tag !include"),
        ("? [a]\n: 1", "key that is not text"),
        ("a: 1\n---\na: 2", "more than one document"),
    ],
    ids=lambda text: text[:12],
)
def test_what_is_too_large_or_not_plain_is_refused(text, message):
    with pytest.raises(BadYaml, match=message):
        parse_yaml(text.encode())


def test_the_longest_list_of_classes_is_read():
    text = "names:\n" + "".join(f"  {index}: a class with a rather long name\n" for index in range(21843))
    assert len(parse_yaml(text.encode())["names"]) == 21843


def test_aliases_and_merge_keys():
    content = typed(parse_yaml(b"a: &a {k: 1, s: 1}\nb: &b {k: 2, p: 2}\nc: {s: 3, <<: [*a, *b]}\nd: *a"))
    assert content["c"] == {"k": 1, "s": 3, "p": 2}
    assert content["d"] == {"k": 1, "s": 1}


WRITTEN = "[on, Off, NO, Yes, none, None, null, ~, 1e-3, 010, 0x10, 'off', \"no\", !!str 3, silu, {no: [off]}]"
MEANT = [True, False, False, True, None, None, None, None, 0.001, 10, 16, "off", "no", "3", "silu", {"no": [False]}]


def test_values_are_read_as_users_mean_them():
    assert repr(typed(parse_yaml(WRITTEN.encode()))) == repr(MEANT)


def test_a_model_file_reads_them_alike_and_its_names_stay_names(tmp_path):
    (tmp_path / "m.yaml").write_text(f"mode: {WRITTEN}\n{NETWORK}  - [-1, 1, No, [{WRITTEN}, mode, off, none]]")
    assert repr(read_config("m.yaml", tmp_path)["head"][-1]) == repr([-1, 1, "No", [MEANT, MEANT, False, None]])


def test_a_model_file_cannot_multiply_itself_with_variables(tmp_path):
    (tmp_path / "m.yaml").write_text(f"v: [{'1, ' * 1000}]\n{NETWORK}  - [-1, 1, Conv, [{'v, ' * 1000}]]")
    with pytest.raises(UserError, match="variables filled in"):
        read_config("m.yaml", tmp_path)
