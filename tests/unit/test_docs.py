import re
import subprocess
import sys

import msgspec
import pytest

from kvferry import Config
from kvferry.config import key_types
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language, *pages):
    for page in pages:
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            yield pytest.param(code, id=f"{page.name}-{number}")


@pytest.mark.parametrize(
    "code", [*examples("python", *(ROOT / f"docs/{name}.md" for name in ("api", "handoff", "sizes")))]
)
def test_the_python_examples_run(folder, code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("text", [*examples("toml", *PAGES)])
def test_the_config_examples_load(text):
    assert Config.from_builtins(msgspec.toml.decode(text)) != Config()


def test_the_configuration_page_has_every_key_with_its_default():
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (?:`(.+?)`|none) \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert sorted(key for key, _ in rows) == sorted(key_types())
    defaults = Config().to_builtins()
    assert [key for key, default in rows if not default] == [
        key for key, _ in rows if defaults[key.split(".")[0]][key.split(".")[1]] is None
    ]
    assert Config.load(None, {key: default for key, default in rows if default}) == Config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_page_names_files_and_functions_that_exist():
    places = re.findall(r"`((?!tests/)[\w/]+\.py)`(?: `([\w.]+)`)?", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 20
    for path, name in places:
        source = (ROOT / "coordinator/kvferry" / path).read_text()
        for part in filter(None, name.split(".")):
            assert re.search(rf"(class|def) {part}\b", source), f"{path} has no {name}"
