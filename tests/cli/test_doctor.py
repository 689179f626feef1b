import pytest

from mindspeed_adapter import cli, platforms
from mindspeed_adapter.diagnostics import installation
from mindspeed_adapter.patches.releases import megatron_folder, megatron_version
from tests.support.python import fake_megatron, run_python, write_files
from tests.support.ranks import run_ranks


def doctor(folder, **env):
    return run_python("-m", "mindspeed_adapter", "doctor", path=[folder], env=env, check=False)


def test_a_sound_installation():
    outcome = run_ranks(1, cli.main, ["doctor"])
    assert outcome.results == [0], outcome.log
    for line in (f"in {megatron_folder()}", "cpu over gloo, because", "applied", "No problems"):
        assert line in outcome.log


def test_it_names_the_megatron_that_wins(tmp_path):
    write_files(tmp_path, {"mindspeed/__init__.py": "", "apex/__init__.py": ""})
    done = doctor(fake_megatron(tmp_path, minor=12))
    assert done.returncode == 1
    assert f"note: Megatron 0.12.1 in {tmp_path}/megatron hides {megatron_version()}" in done.stdout
    for text in ("off PYTHONPATH", "mindspeed is installed", "apex is hidden", "not tried"):
        assert text in done.stdout


def test_it_works_on_a_broken_ascend_host(tmp_path):
    files = {
        "torch_npu/__init__.py": "raise ImportError('libhccl.so: cannot open')",
        "torch_npu/version.py": "__version__ = '2.6.0.post1'",
        "cann/x86_64-linux/ascend_toolkit_install.info": "package_name=toolkit\nversion=9.1.0\n",
    }
    env = {platforms.VARIABLE: None, "ASCEND_LAUNCH_BLOCKING": "1"}
    done = doctor(write_files(tmp_path, files), ASCEND_HOME_PATH=tmp_path / "cann", **env)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    for text in (
        f"2.6.0.post1 in {tmp_path}/torch_npu",
        f"9.1.0 in {tmp_path}/cann",
        "does not match torch",
        "libhccl.so: cannot open",
        "turns the task queue off",
    ):
        assert text in done.stdout


def test_it_says_what_an_ascend_host_lacks(tmp_path):
    done = doctor(tmp_path, ASCEND_HOME_PATH=None, **{platforms.VARIABLE: "npu"})
    assert "Install the `npu` extra" in done.stdout and "set_env.sh" in done.stdout


@pytest.mark.parametrize(
    ("torch", "torch_npu", "cann", "wanted"),
    [
        ("2.12.0+cpu", "2.12.0.post2", "9.1.0", []),
        ("2.13.0+cpu", "2.13.0", "9.2.0", []),
        ("2.13.0+cpu", "2.13.0", "9.1.0", ["released with CANN 9.2.0, not 9.1.0"]),
        ("2.13.0+cu130", "2.13.0", "9.2.0", ["is a CUDA build"]),
        ("2.12.1+cpu", "2.12.0", "9.1.0", ["does not match torch 2.12.1"]),
        ("2.14.0+cpu", "2.14.0", "9.2.0", ["2.14.0 has not been tested"]),
        ("2.13.0+cpu", "2.7.1.post8", "8.3.RC1", ["not been tested", "not match", "too old"]),
    ],
)
def test_it_names_each_mismatch(torch, torch_npu, cann, wanted, tmp_path, monkeypatch):
    if "+cu" in torch:
        write_files(tmp_path, {"lib/libc10_cuda.so": ""})
    versions = {"torch": (torch, tmp_path), "torch_npu": (torch_npu, tmp_path)}
    monkeypatch.setattr(installation, "package", versions.get)
    monkeypatch.setattr(installation, "cann", lambda: (cann, tmp_path))
    found = [*installation.problems(wants_npu=True), *installation.notes(on_cuda=False)]
    found = [text for text in found if not text.startswith("Megatron")]  # `MEGATRON` hides one.
    assert len(found) == len(wanted) and all(map(str.__contains__, found, wanted)), found
