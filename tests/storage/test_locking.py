import subprocess
import sys

import models
import pytest

import srmc
from srmc.runtime.atomic_write import get_sibling_path

LOCK_HOLDER_SCRIPT = """
import sys, filelock
with filelock.FileLock(sys.argv[1]):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_a_checkpoint_has_one_writer_until_that_process_is_killed(fit, tmp_path):
    path, link = tmp_path / "run.nc", tmp_path / "link.nc"
    link.symlink_to(path)
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, get_sibling_path(path, ".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "locked\n"
        for write in (lambda: models.sample(checkpoint=link), lambda: fit.save(path)):
            with pytest.raises(srmc.InputError, match="in use by another run"):
                write()
        assert not path.exists()
        holder.kill()
    models.assert_same_run(models.sample(checkpoint=path), srmc.load(path))


def test_a_run_holds_the_lock_before_its_first_save_and_releases_it_on_an_error(tmp_path):
    path = tmp_path / "run.nc"

    def start_second_run(x):
        models.sample(checkpoint=path, data=models.DATA | {"shape": 6.0})

    with pytest.raises(srmc.InputError, match="in use by another run"):
        srmc.sample(start_second_run, 0.0, checkpoint=path)
    assert models.sample(checkpoint=path, draws=20).draws["scale"].shape == (4, 20)
