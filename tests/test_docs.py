"""The manual: its examples run, and its links, settings and metrics exist."""

import re

import pytest

from open_rl.config import SETTINGS
from open_rl.config.open_instruct import FLAGS as THEIR_FLAGS
from open_rl.config.peers import COUNTERPARTS
from open_rl.config.trl import FLAGS as TRLS_FLAGS
from open_rl.environments.settings import PARSERS
from scripts import write_settings_page
from tests.manual import has_examples, run_examples
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page.read_text())], ids=name_of)
@pytest.mark.slow_after_first_case
def test_the_pages_examples_work(page, cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page.read_text(), cli, tiny_model())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_settings_exist(page):
    text = page.read_text()
    families = ("vllm_", "eval_", "reward_", "rho_", "critic_", "llm_judge_", "checkpoint_", "num_", "fsdp_")
    assert {name for name in re.findall(r"`(\w+)`", text) if name.startswith(families)} <= {
        *SETTINGS,
        *PARSERS,
        *(THEIR_FLAGS if page.name == "open-instruct.md" else ()),
        *(TRLS_FLAGS if page.name == "trl-and-verl.md" else ()),
        *(
            name
            for each in COUNTERPARTS
            for name in f"{each.trl} {each.verl}".split()
            if page.name == "trl-and-verl.md"
        ),
        "num_steps_off_policy",
        "reward_model",
    }


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_row_of_a_table_has_all_its_cells(page):
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        borders = [len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()]
        assert len(set(borders)) == 1 and table.splitlines()[1].startswith("|---"), table


def test_the_settings_page_is_current():
    assert write_settings_page.PAGE.read_text() == write_settings_page.page(), "run scripts/write_settings_page.py"


def test_the_metrics_page_names_every_metric_of_a_run(fit, eval_data):
    result = fit(num_training_steps=1, beta=0.1, dataset_mixer_eval_list=eval_data, advantage_estimator="gae")
    page = (ROOT / "docs" / "reference" / "metrics.md").read_text()
    patterns = []
    for row in re.findall(r"^\| (`.*?) \|", page, re.MULTILINE):
        names = re.findall(r"`([^`]+)`", row)
        endings = "|".join(["", *(name for name in names if name.startswith("_"))])
        patterns += [re.sub(r"[A-Z][A-Z_]*[A-Z]|K$|\.\.\.", ".+", name) + f"({endings})" for name in names]
    unnamed = {name for name in result.metrics if not any(re.fullmatch(pattern, name) for pattern in patterns)}
    assert unnamed == {"step"}
