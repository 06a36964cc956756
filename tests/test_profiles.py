import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from oversub.config import profiles
from oversub.config.profiles.document import LARGEST_FILE
from oversub.config.resolution import explain, resolve
from oversub.config.settings import DECLARED, PROFILE, Settings
from oversub.config.sizes import GIB, Budget
from oversub.errors import SettingError
from oversub.profiles import reference

ROOT = Path(__file__).parent.parent

CLEAN = """\
# For the café's workstation
version: 1
host_budget: 12G
spill_dir: /scratch/my spill
placement: static
quiet: true
"""
MEANING = Settings(
    host_budget=Budget(size=12 * GIB),
    spill_dir=Path("/scratch/my spill"),
    placement="static",
    quiet=True,
)


@pytest.fixture(autouse=True)
def own_profiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for each in [*DECLARED.values(), PROFILE]:
        monkeypatch.delenv(each.variable, raising=False)
    folder = tmp_path / "config" / "oversub" / "profiles"
    folder.mkdir(parents=True)
    return folder


def read(content):
    Path("p.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve(profile="p.yaml")


def refusal(content):
    with pytest.raises(SettingError) as raised:
        read(content)
    return str(raised.value).replace(f"{Path.cwd()}/", "")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(encoding, newline):
    assert read(CLEAN.replace("\n", newline).encode(encoding)) == MEANING
    wrong = CLEAN.replace("12G", "12").replace("\n", newline).encode(encoding)
    assert refusal(wrong).startswith("p.yaml:3: ")


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("host_budget", "host-budget"),
        ("host_budget", "Host Budget"),
        ("host_budget", "HOST_BUDGET "),
        ("host_budget", "\ufeffhostBudget"),
        ("12G", "12 GiB"),
        ("12G", "12g  # half of it"),
        ("12G", "'12G'"),
        ("12G", "12884901888"),
        ("12G", "\n  12G"),
        ("12G", "12G\t# tabbed\t"),
        ("12G", "!!str 12G"),
        (": ", ":\t"),
        (": ", ":\N{NO-BREAK SPACE}"),
        ("\n", "\n\n\t"),
        ("static", "STATIC"),
        ("true", "Yes"),
        ("true\n", "true"),
        ("true\n", "true\n...\n"),
        ("true\n", "true\n---\n"),
        ("true\n", "true\n\x1a"),
        ("version: 1", "---"),
        ("version: 1", "version: '1'\ndescription: One\n  and two"),
    ],
)
def test_spellings(clean, typed):
    assert read(CLEAN.replace(clean, typed)) == MEANING


def test_json_and_comments_are_profiles_too():
    content = json.dumps({"host_budget": "12G", "quiet": True}, indent="\t")
    assert read(content) == Settings(host_budget=Budget(size=12 * GIB), quiet=True)
    assert read("# host_budget: 12G\n") == Settings()


def test_an_alias_for_a_single_value():
    found = read("host_headroom: &room 2G\ndevice_headroom: *room")
    assert found.device_headroom == Budget(size=2 * GIB)


@pytest.mark.parametrize(
    ("written", "folder"),
    [
        ("~/spill", "/home/someone/spill"),
        ("'~'", "/home/someone"),
        ("$SCRATCH/spill", "/scratch/spill"),
        ("${SCRATCH}2/$$5", "/scratch2/$5"),
        ("$(touch ran)/`touch ran`", "$(touch ran)/`touch ran`"),
        ("2024", "2024"),
    ],
)
def test_paths(written, folder, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("SCRATCH", "/scratch")
    assert read(f"spill_dir: {written}").spill_dir == Path.cwd() / folder
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "line", "fix"),
    [
        ("quiet: on\nhost_budgt: 12G", 2, "did you mean host_budget?"),
        ("colour: red", 1, "use version, description, extends, host_budget"),
        ("profile: desktop", 1, "write extends"),
        ("host_budget: 1G\n\nhost-budget: 2G", 3, "already set on line 1"),
        ("host_budget:12G", 1, "a space after the colon"),
        ("# note\nhost_budget:12G\nquiet: on", 2, "a space after the colon"),
        ("quiet: on\nhost_budget:12G", 2, "a space after the colon"),
        ("quiet: on\nhost_budget:12G # note\nprefetch: on", 2, "a space after the colon"),
        ("host_budget:12G\nquiet:on", 1, "a space after the colon"),
        ("host_budget:12G # note\nquiet: on", 1, "a space after the colon"),
        ("host_budget = 12G\nquiet = on", 1, "a space after the colon"),
        ("host_budget: -4G", 1, "leave out the minus sign"),
        ("host_budget: 12", 1, "did you mean 12G?"),
        ("", 1, "the file is empty"),
        ("spill_dir: off", 1, "set spill_budget to 0"),
        ("spill_dir: ${HOME:-/tmp}", 1, "other than ${NAME}"),
        ('spill_dir: "\\ud800"', 1, "is not a path"),
        ('spill_dir: "\\UFFFFFFFF"', 1, "out of range"),
        ("host_budget:", 1, "remove the line"),
        ("spill_dir: ~", 1, "no value"),
        ("host_budget: [1G, 2G]", 1, "not a list"),
        ("placement: statc", 1, "did you mean static?"),
        ("spill_dir: $NO_SUCH_VARIABLE/x", 1, "$NO_SUCH_VARIABLE is not set"),
        ("spill_dir: \u201c/scratch\u201d", 1, "use straight ones"),
        ("spill_dir: /a\n  quiet:on", 1, "start every key in the same column"),
        ("spill_dir: /a\n  quiet: on", 2, "start every key in the same column"),
        ("quiet: on\nspill_dir: '/a\nprefetch: on", 2, "close the quotes"),
        ("spill_dir: /café".encode("cp1252"), 1, "save the file as UTF-8"),
        ("quiet: on\n\x1b[2J", 2, r"'\x1b' is not text"),
        ('"\\e[2J": 1', 1, r"no setting '\x1b[2J'"),
        ("oversub:\n  host_budget: 12G", 2, "at the top level"),
        ("- host_budget: 12G", 1, "at the top level"),
        ("quiet: on\n---\nprefetch: on", 3, "one document"),
        ("novelty: 1\nversion: 2\nmore:\n  nested: 1", 2, "needs a newer oversub"),
        ("version: 0.1.0", 1, "write version: 1"),
        ("\nextends: desktp", 2, "did you mean desktop?"),
        ("extends: gone.yaml", 1, "cannot read 'gone.yaml' (No such file"),
        ("extends: p.yaml", 1, "cycle, p.yaml -> p.yaml"),
        ("quiet: !!python/object/apply:os.mkdir [ran]", 1, "remove the tag"),
    ],
)
def test_refusals_give_file_line_and_fix(content, line, fix):
    message = refusal(content)
    assert message.startswith(f"p.yaml:{line}: ") and fix in message
    assert message.isprintable() and not Path("ran").exists()


def test_limits():
    assert read("#" * LARGEST_FILE) == Settings()
    assert "64 KiB at most" in refusal("#" * (LARGEST_FILE + 1))
    with pytest.raises(SettingError, match="64 KiB at most"):
        resolve(profile="/dev/zero")
    assert "is not a time" in refusal("stall_timeout: " + "1" * 60_000 + "!")
    assert "nested too deeply" in refusal("extends: " + "[" * 60_000)
    assert "nested too deeply" in refusal("quiet: " + "{a: " * 15_000)


def test_bombs():
    levels = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 9)}]" for n in range(40)]
    message = refusal("\n".join(["k0: &k0 [x]", *levels]))
    assert message.startswith("p.yaml:2: the alias '*k0' must stand for a single value")

    for n in range(20):
        Path(f"{n}.yaml").write_text(f"extends: [{', '.join([f'{n + 1}.yaml'] * 9)}]")
    Path("20.yaml").write_text("version: 1")
    assert "32 files at most" in refusal("extends: 0.yaml")


PIECES = [*DECLARED, "extends", "version", "12G", "static", "&a ", "*a", "!!", "%YAML ", "${"]
PIECES += [": ", "\n", "- ", "---", '"\\U', '"\\x', "\\0", "FFFFFFFF", *" \t\0'\"[]{}|>#?~/,\x85"]


@settings(derandomize=True, deadline=None, max_examples=500, suppress_health_check=HealthCheck)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.binary())
def test_any_file_is_read_or_refused_in_one_line(content):
    try:
        assert isinstance(read(content), Settings)
    except SettingError as error:
        assert str(error).isprintable() and "p.yaml:" in str(error)


def test_extending():
    Path("site").mkdir()
    Path("site/base.yaml").write_text("extends: training\nhost_budget: 1G\nspill_dir: spill")
    Path("site/job.yaml").write_text("extends: [base.yaml, Inference]\nhost_budget: 2G")
    found = explain(profile="site/job.yaml")
    assert found["host_budget"] == (Budget(size=2 * GIB), f"{Path.cwd()}/site/job.yaml:2")
    assert found["spill_dir"].value == Path.cwd() / "site" / "spill"
    assert "training.yaml" in found["host_headroom"].origin
    assert "inference.yaml" in found["device_headroom"].origin


def test_a_cycle_is_named():
    Path("q.yaml").write_text("quiet: on\nextends: ./p.yaml")
    assert refusal("extends: q.yaml") == (
        "q.yaml:2: the profiles form a cycle, p.yaml -> q.yaml -> p.yaml; remove './p.yaml' here"
    )


def test_the_users_own_profiles(own_profiles):
    (own_profiles / "static.yml").write_text("extends: static\nquiet: on")
    (own_profiles / "default.yaml").write_text("prefetch: off")
    assert resolve(profile="static") == Settings(placement="static", quiet=True)
    assert resolve() == Settings(prefetch=False)


def test_a_forgotten_suffix():
    Path("job.yaml").touch()
    with pytest.raises(SettingError, match=r"did you mean job\.yaml\?"):
        resolve(profile="job")


def test_shipped_profiles_all_differ():
    shipped = {name: resolve(profile=name) for name in profiles.named()}
    assert {"default", "desktop", "inference", "training", "static", "managed"} <= shipped.keys()
    assert shipped["default"] == resolve() == Settings()
    assert len(set(shipped.values())) == len(shipped)
    manual = (ROOT / "docs" / "profiles.md").read_text(encoding="utf-8")
    for name in shipped:
        (row,) = (line for line in manual.splitlines() if line.startswith(f"| `{name}` |"))
        for key, (value, _) in profiles.load(name, "test").items():
            assert f"`{key}: {DECLARED[key].type.write(value)}`" in row


def oversub_profile(*words):
    command = [sys.executable, "-m", "oversub", "profile", *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_list_and_show(own_profiles, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(profiles.__file__).parents[3]))
    monkeypatch.setenv("OVERSUB_QUIET", "1")
    (own_profiles / "mine.yaml").write_text('description: "Mine\\e[2J"\nhost_budget: 1.5 GiB')
    (own_profiles / "broken.yaml").write_text("host_budget: 12")

    rows = dict(line.split(maxsplit=1) for line in oversub_profile("list").splitlines())
    assert rows["mine"] == r"Mine\x1b[2J" and "did you mean 12G?" in rows["broken"]
    listing = json.loads(oversub_profile("list", "--json"))["profiles"]
    assert [each["name"] for each in listing] == list(rows)

    shown = json.loads(oversub_profile("show", "mine", "--json"))["settings"]
    assert shown["host_budget"] == {"value": "1536M", "origin": f"{own_profiles}/mine.yaml:2"}
    assert shown["quiet"] == {"value": "true", "origin": "OVERSUB_QUIET"}
    assert shown["prefetch"] == {"value": "true", "origin": "default"}
    table = [line.split() for line in oversub_profile("show", "mine").splitlines()[1:]]
    assert table == [[name, *each.values()] for name, each in shown.items()]


@pytest.mark.parametrize("name", reference.files())
def test_generated_docs_are_current(name):
    stored = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert stored == reference.files()[name], "run: python -m oversub.profiles.reference docs"


def test_the_schema_agrees_with_the_reader():
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.Draft7Validator.check_schema(reference.schema())
    validator = jsonschema.Draft7Validator(reference.schema())
    defaults = {name: reference.schema()["properties"][name]["default"] for name in DECLARED}
    for document, valid in [
        (defaults, True),
        ({"version": 1, "extends": ["desktop"], "host_budget": "12 GiB", "spill_budget": 0}, True),
        ({"device_budget": "75%", "stall_timeout": "2min", "host_budget": 2**31}, True),
        ({"host_budget": 12}, False),
        ({"host_budget": "-1G"}, False),
        ({"host_budgt": "1G"}, False),
        ({"chunk_size": "5%"}, False),
        ({"placement": "fixed"}, False),
        ({"stall_timeout": 0}, False),
        ({"version": 2}, False),
    ]:
        assert validator.is_valid(document) == valid
        assert (read if valid else refusal)(json.dumps(document))
