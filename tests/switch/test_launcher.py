"""`python -m baracuda_torch run` and `compare`, mostly against what plain `python` does."""

import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

import baracuda_torch
from baracuda_torch._launcher.compare import Run, advice

PACKAGE_PARENT = Path(baracuda_torch.__file__).parents[1]
RUN, COMPARE = (("-m", "baracuda_torch", action) for action in ("run", "compare"))


@pytest.fixture
def python(tmp_path):
    """Runs Python in `tmp_path`, and checks that it leaves no temporary file of ours."""

    def run(*arguments, status=0, path=(PACKAGE_PARENT,), cwd=tmp_path, **variables):
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "TMPDIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=cwd,
            env=os.environ | variables,
            input="typed",
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert list(tmp_path.glob("baracuda_torch-*")) == []
        return done

    return run


@pytest.fixture
def write(tmp_path):
    def file(name, text, mode=0o644):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    return file


def routed(report):
    (total,) = re.findall(r"^total +(\d+)", report, flags=re.MULTILINE)
    return int(total)


SURROUNDINGS = """
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own())).__class__))
print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through, input())
print("torch" in sys.modules, "sitecustomize" in sys.modules)
sys.exit(3)
"""
# With deterministic=True this is routed whatever its size.
ADD = "torch.zeros(3, 4).index_add_(0, torch.tensor([0, 2, 2]), torch.ones(3, 4))"


@pytest.mark.parametrize(
    ("options", "program"),
    [
        ([], ["folder/script.py"]),
        (["-O", "-Wignore"], ["-m", "folder.script"]),
        ([], ["folder"]),
        ([], ["plain"]),
    ],
    ids=["script", "module", "folder", "no suffix"],
)
def test_a_program_sees_what_python_shows_it(python, write, options, program):
    for name in ("folder/script.py", "folder/__main__.py", "plain"):
        write(name, SURROUNDINGS, 0o755)
    words = [*program, "--help", "--", "--deterministic", "-m", "a b"]
    launched = python(*options, "-um", *RUN[1:], "--deterministic", *words, status=3)
    assert launched.stdout == python(*options, "-u", *words, status=3).stdout
    assert routed(launched.stderr) == 0


def test_the_report_follows_a_traceback_that_has_no_frame_of_ours(python, write):
    write("script.py", f"import torch\n{ADD}\nraise ValueError('mine')")
    errors = python(*RUN, "--deterministic", "script.py", status=1).stderr
    traceback, report = errors.split("ValueError: mine")
    assert len(re.findall(r'File "', traceback)) == 1
    assert routed(report) == 1


def test_threads_set_before_importing_pytorch_count(python, write):
    script = "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch, baracuda_torch as bt\n"
    write("script.py", script + "print(torch.get_num_threads(), bt.is_enabled())")
    assert python(*RUN, "script.py", OMP_NUM_THREADS="2").stdout == "1 True\n"


def test_the_launcher_binds_the_program_to_no_core(python, write):
    write("script.py", "import os; print(sorted(os.sched_getaffinity(0)))")
    done = python(*RUN, "script.py", OMP_NUM_THREADS="2", OMP_PROC_BIND="true")
    assert done.stdout == f"{sorted(os.sched_getaffinity(0))}\n"


@pytest.mark.parametrize("first", ["baracuda_torch", "torch_geometric.nn"])
@pytest.mark.torchscript
def test_pytorch_may_be_imported_by_another_library(python, write, first):
    pytest.importorskip("torch_geometric")
    script = f"""
import {first}
import torch, baracuda_torch
from torch_geometric.nn import SAGEConv
SAGEConv(64, 2)(torch.ones(99, 64), torch.randint(99, (2, 9999)))
report = baracuda_torch.routing_report()
assert report.fused and not report.notes, report
"""
    python(*RUN, "--deterministic", write("script.py", script))


CHILDREN = f"""
import subprocess, sys, torch

class Row(float): pass

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, _): return Row({ADD}.sum())

if __name__ == "__main__":
    {ADD}
    for method in ("fork", "spawn", "forkserver"):
        options = dict(num_workers=1, multiprocessing_context=method, collate_fn=list)
        (batch,) = torch.utils.data.DataLoader(Rows(), **options)
        assert type(batch[0]) is Row and batch == [12]
    subprocess.run([sys.executable, "-c", "import torch; {ADD}"], check=True)
"""


def test_children_have_the_switch_on_and_share_one_report(python, write):
    errors = python(*RUN, "--deterministic", write("script.py", CHILDREN)).stderr
    assert routed(errors) == 5
    assert "In 5 processes" in errors


def test_a_console_command_is_found_on_the_path(python, write):
    script = write("bin/train", f"#!{sys.executable}\nimport torch\n{ADD}\nprint(__file__)", 0o755)
    write("train/data", "A folder of the same name is no script.")
    path = f"{script.parent}{os.pathsep}{os.environ['PATH']}"
    done = python(*RUN, "--deterministic", "train", PATH=path)
    assert (done.stdout, routed(done.stderr)) == (f"{script}\n", 1)


def test_a_shell_script_keeps_its_signals_and_reports_only_uses_of_pytorch(python, write):
    lines = [f"{sys.executable} -c '{code}'" for code in ("pass", f"import torch; {ADD}")]
    write("train.sh", "\n".join(["#!/bin/sh", *lines, "kill -PIPE $$"]), 0o755)
    done = python(*RUN, "--deterministic", "./train.sh", status=-signal.SIGPIPE)
    assert routed(done.stderr) == 1


@pytest.mark.parametrize("launcher_is_inside", [True, False])
def test_torchrun(python, write, launcher_is_inside):
    write("script.py", f"import torch\n{ADD}")
    torchrun, run = ("-m", "torch.distributed.run", "--nproc-per-node=1"), (*RUN, "--deterministic")
    words = (*torchrun, *run) if launcher_is_inside else (*run, *torchrun)
    assert routed(python(*words, "script.py").stderr) == 1


def test_the_users_own_sitecustomize_runs_once(python, write):
    own = write("own/sitecustomize.py", "print('customised')")
    write("script.py", "import sitecustomize; print(sitecustomize.__file__)")
    done = python(*RUN, "script.py", path=[own.parent, PACKAGE_PARENT])
    assert done.stdout == f"customised\ncustomised\n{own}\n"  # The first is the launcher's.


def test_a_python_that_lacks_the_package_is_unharmed(python, write, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    write("its/torch.py", "")
    child = write("its/child.py", "import sys, torch; print('baracuda_torch' in sys.modules)")
    script = f"""
import subprocess
done = subprocess.run([{str(tmp_path / "other/bin/python")!r}, {str(child)!r}], capture_output=True)
assert (done.returncode, done.stdout, done.stderr) == (0, b"False\\n", b""), done
import torch
{ADD}
"""
    # Only the launcher's working directory has the package, unless it is installed.
    done = python(*RUN, "--deterministic", write("script.py", script), path=[], cwd=PACKAGE_PARENT)
    assert routed(done.stderr) == 1


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (RUN, "name a script, a module or a command"),
        ((*COMPARE, "missing.py"), "can't open 'missing.py'"),
        ((*RUN, "./broken"), "can't run './broken'"),
        (("-E", *RUN, "broken"), "leave out -E"),
    ],
)
def test_a_bad_command_line_is_refused(python, write, tmp_path, words, complaint):
    write("broken", "#!/no/such/interpreter", 0o755)
    (tmp_path / "baracuda_torch").symlink_to(PACKAGE_PARENT / "baracuda_torch")  # for -E
    assert complaint in python(*words, status=2).stderr


def test_compare_runs_both_ways_and_advises(python, write, device):
    script = f"""
import sys, torch
{ADD}
is_on = "baracuda_torch" in sys.modules
print(is_on, sys.argv[1:])
held = torch.ones(2**20 if is_on else 2**28, device="{device}")
"""
    output = python(*COMPARE, "--deterministic", write("script.py", script), "--help").stdout
    assert output.startswith("False ['--help']\nTrue ['--help']\n")
    assert re.search(r"wall time +[\d.]+ s +[\d.]+ s", output)
    place = "host" if device == "cpu" else "GPU"
    off, on = map(int, re.search(rf"peak {place} memory +(\d+) MiB +(\d+) MiB", output).groups())
    assert off - on > 400
    assert routed(output) == 1
    assert output.splitlines()[-1].startswith("Use the switch")


def test_compare_stops_at_a_program_that_fails_by_itself(python, write):
    output = python(*COMPARE, write("script.py", "print('ran'); exit(4)"), status=4).stdout
    assert output.count("ran") == 1
    assert "failed without the switch" in output


@pytest.mark.parametrize(
    ("off", "on", "expected"),
    [
        ({}, {"seconds": 5}, "Use the switch: the program ran 2.00 times as fast"),
        ({}, {"seconds": 12}, "Leave the switch off: the program took 1.20 times as long"),
        ({"seconds": 100}, {"seconds": 97}, "no clear difference"),
        ({"seconds": 3}, {"seconds": 2}, "no clear difference"),
        ({"gpu": 400}, {"gpu": 100}, "saved 75% of the peak"),
        ({}, {"seconds": 5, "calls": 0}, "no use for the switch"),
        ({}, {"seconds": 1, "status": 1}, "only with it did the program fail"),
        ({"calls": 1}, {}, "both runs had the switch on"),
    ],
)
def test_advice(off, on, expected):
    def run(calls, status=0, seconds=10, gpu=0):
        report = SimpleNamespace(lines=[None] * calls, routed=calls, fused=0)
        return Run(status, seconds, 1000, gpu, report)

    assert expected in advice(run(**{"calls": 0} | off), run(**{"calls": 1} | on))
