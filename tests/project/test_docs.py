"""Runs the Python examples of the README and of docs/, and compares the output that they show.

The blocks of a page share their variables. A block shows its output in one of three ways: after
`>>>` prompts, in a `text` block that follows it directly, or in comments on its `print` lines.
A block that names "cuda" without asking `is_available()` runs only on a GPU.
"""

import contextlib
import doctest
import io
import re
from pathlib import Path

import pytest

import baracuda_torch as bt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(
    r"^```(?:python|pycon)\n(?P<code>(?:(?!```).*\n)*)```\n(?:\n*```text\n(?P<output>(?:(?!```).*\n)*)```)?",
    re.MULTILINE,
)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def name_of(page):
    return str(page.relative_to(ROOT))


def needs_gpu(code):
    return re.search(r"[\"']cuda|\.cuda\b", code) is not None and "is_available" not in code


def cases():
    for page in PAGES:
        blocks = list(BLOCK.finditer(page.read_text()))
        on_cpu = [block for block in blocks if not needs_gpu(block["code"])]
        compiles = any("torch.compile" in block["code"] for block in blocks)
        if on_cpu:
            marks = [pytest.mark.inductor] * compiles
            yield pytest.param(page, on_cpu, id=name_of(page), marks=marks)
        if on_cpu != blocks:
            yield pytest.param(page, blocks, id=f"{name_of(page)}-cuda", marks=pytest.mark.cuda)


def run_session(code, names, page, line):
    session = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
    session.globs = names
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=FLAGS)
    assert not runner.run(session, out=report.append, clear_globs=False).failed, "".join(report)


def run_script(code, shown, names, page, line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile("\n" * line + code, str(page), "exec"), names)
    if shown is None:
        shown = "".join(re.findall(r"^ *print\(.*\) +# (.*\n)", code, re.MULTILINE))
    same = doctest.OutputChecker().check_output(shown, printed.getvalue(), FLAGS)
    assert same, f"{page.name}:{line} shows\n{shown}but prints\n{printed.getvalue()}"


@pytest.mark.parametrize(("page", "blocks"), list(cases()))
def test_examples_print_what_the_page_shows(page, blocks, tmp_path, monkeypatch, request):
    request.addfinalizer(bt.disable)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks:
        line = block.string.count("\n", 0, block.start("code"))
        if re.search("^>>> ", block["code"], re.MULTILINE):
            run_session(block["code"], names, page, line)
        else:
            run_script(block["code"], block["output"], names, page, line)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_to_files_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.rst"))
    listed = re.findall(r"^\.\. auto(?:function|class|exception):: (\w+)", pages, re.MULTILINE)
    assert sorted(listed) == sorted(bt.__all__)
