"""What the documents state, where no doctest covers it."""

import inspect
import re
from pathlib import Path

import kfac_lite

ROOT = Path(__file__).parents[1]


def test_the_readme_snippet_trains(capsys):
    readme = (ROOT / "README.md").read_text()
    (snippet,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(snippet, {"__name__": "readme"})
    assert float(capsys.readouterr().out) < 0.2  # It starts near log(4).


def test_the_api_page_has_every_name_and_default():
    page = (ROOT / "docs/api.md").read_text()
    for name in [*kfac_lite.__all__, *kfac_lite.losses.__all__]:
        assert name in page or inspect.ismodule(getattr(kfac_lite, name))
    for name, option in inspect.signature(kfac_lite.kfac).parameters.items():
        if option.kind == option.KEYWORD_ONLY:
            assert f"| `{name}` | `{option.default!r}` |".replace("'", '"') in page


def test_links_lead_to_files():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([\w./-]+)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
