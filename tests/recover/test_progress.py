"""A recovery's changes to files survive an interruption at any point, and can be taken back from there."""

import errno
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

from coordinator.core.errors import PermanentError
from coordinator.host.kit import KitEntry
from coordinator.recover import progress as module
from coordinator.recover.progress import Progress, Record
from tests.support.hosts import write, write_script
from tests.support.recovery import tree


class Killed(BaseException):
    pass


class Disk:
    """A host's files, and a record that is kept in memory. The n-th write of it, or rename, kills the run."""

    def __init__(self, root, monkeypatch):
        self.root, self.warnings, self.fuse = root, [], -1
        plan = Record.model_fields["plan"].annotation.model_construct(id="p")
        self.saved = Record.model_construct(plan=plan, node="cp1")
        rename = module._rename

        def save(progress):
            changes = [change.model_copy() for change in progress.record.changes]
            self.saved = progress.record.model_copy(update={"changes": changes})
            self._burn()

        monkeypatch.setattr(Progress, "save", save)
        monkeypatch.setattr(module, "_rename", lambda *ends: (rename(*ends), self._burn()))
        monkeypatch.setattr(os, "fsync", lambda _: None)
        monkeypatch.setenv("PATH", str(root / "no-programs"))

    def _burn(self):
        self.fuse -= 1
        if self.fuse == 0:
            raise Killed

    def open(self):
        """Return what a new process would read."""
        changes = [change.model_copy() for change in self.saved.changes]
        return Progress(
            self.root / "r", self.saved.model_copy(update={"changes": changes}), self.warnings.append
        )

    def run(self, work, kill_at=-1):
        """Return whether the work came to its end."""
        self.fuse = kill_at
        try:
            work(self.open())
        except Killed:
            return False
        finally:
            self.fuse = -1
        return True

    def files(self):
        return tree(self.root, leftovers=False)

    def contents(self):
        return {content for _, content in tree(self.root).values()}


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


def file(text, mode=0o600, **owner):
    return KitEntry("file", mode, content=text.encode(), **owner)


def random_step(chance, root, number):
    path = root.joinpath(*chance.choices("ab", k=chance.randint(1, 2)), f"x{chance.randint(1, 2)}")

    def build(progress):
        if not any(c.action == "placed" and c.path == str(path) for c in progress.pending()):
            shutil.rmtree(staged := progress.staging(path), ignore_errors=True)
            write(staged / "db", f"built {number}")
        progress.place(path)

    def temporarily(progress):
        progress.put(path.with_name("temporary"), file("for a moment"))
        progress.undo(path.with_name("temporary"))

    return chance.choice(
        [
            lambda progress: progress.put(path, file(f"put {number}", 0o640)),
            lambda progress: progress.put(path, KitEntry("link", 0o777, target="nowhere")),
            lambda progress: progress.put(path.parent, KitEntry("directory", 0o750)),
            lambda progress: progress.move_aside(path),
            lambda progress: progress.move_aside(path.parent),
            lambda progress: progress.claim(path),
            build,
            temporarily,
        ]
    )


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 600), marks=pytest.mark.endurance)])
def test_any_part_of_any_changes_is_undone_to_the_original_files(tmp_path, monkeypatch, seeds):
    for seed in seeds:
        with monkeypatch.context() as patch:
            chance, disk = random.Random(seed), Disk(tmp_path / str(seed), patch)
            for name in ["top", *chance.sample(["a/x1", "a/x2/db", "a/b/x1", "b/x1", "a/temporary"], 4)]:
                write(disk.root / name, f"original {name}")
            before, originals = disk.files(), disk.contents()
            steps = [random_step(chance, disk.root, number) for number in range(chance.randint(1, 5))]
            for step in steps[:-1]:
                disk.run(step, chance.randint(1, 12)) or disk.run(step)
            disk.run(steps[-1], chance.randint(1, 12))
            assert originals <= disk.contents(), seed
            assert disk.open().lost() == [], seed
            while not disk.run(Progress.undo, chance.randint(2, 8)):
                assert disk.open().lost() == [], seed
            assert disk.files() == before, seed


def test_a_run_that_is_killed_anywhere_ends_as_one_that_was_not(tmp_path, monkeypatch):
    results = []
    for point in itertools.count(1):
        with monkeypatch.context() as patch:
            disk = Disk(tmp_path / str(point), patch)
            write(disk.root / "etc/key", "old")

            def work(progress, root=disk.root):
                progress.put(root / "etc/key", file("new", 0o640))
                progress.put(root / "new", KitEntry("directory", 0o750))

            finished = disk.run(work, point)
            disk.run(work)
            results.append(tree(disk.root))
            assert disk.warnings == []
        if finished:
            break
    assert len(results) > 7 and all(result == results[-1] for result in results)
    assert results[-1]["/etc/key"] == (0o100640, b"new") and results[-1]["/new"][0] == 0o40750
    assert results[-1]["/etc/.before-recovery-p/key"][1] == b"old"


def test_what_a_reboot_creates_in_the_way_is_kept_and_reported(disk):
    path = write(disk.root / "data", "old")
    progress = disk.open()
    write(progress.staging(path), "restored")
    progress.move_aside(path)
    write(path, "made after a reboot")
    progress.place(path)
    assert path.read_text() == "restored"

    assert not disk.run(Progress.undo, 3)  # The restored data has gone, and the old is not back yet.
    write(path, "made after another reboot")
    disk.run(Progress.undo)
    assert path.read_text() == "old"
    assert {b"restored", b"made after a reboot", b"made after another reboot"} < disk.contents()
    assert len(disk.warnings) == 2 and all(f"{path} has appeared" in text for text in disk.warnings)


def test_a_directory_left_by_an_earlier_recovery_is_not_taken_for_this_ones(disk):
    path = write(disk.root / "data", "present")
    write(disk.root / ".before-recovery-p/data", "long ago")
    disk.open().put(path, file("restored"))
    assert path.read_text() == "restored"
    disk.open().undo()
    assert path.read_text() == "present" and b"long ago" in disk.contents()


def test_nothing_moves_if_the_staged_data_is_gone(disk):
    path = write(disk.root / "data", "old")
    with pytest.raises(PermanentError, match="is gone"):
        disk.open().place(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize("number", [errno.EBUSY, errno.EXDEV])
def test_a_path_that_cannot_be_renamed_is_explained_and_stays(disk, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    path = write(disk.root / "mounted", "old")
    before = disk.files()
    with monkeypatch.context() as patch, pytest.raises(PermanentError, match="mount point"):
        patch.setattr(Path, "rename", refuse)
        disk.open().put(path, file("new"))
    disk.open().undo()
    assert disk.files() == before


def test_files_get_their_owner_and_label_and_existing_directories_keep_their_mode(disk, monkeypatch):
    owners, log = {}, disk.root / "labelled"
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "chown", lambda path, *ids, **_: owners.update({path.name: ids}))
    monkeypatch.setenv("PATH", str(write_script(disk.root / "bin/restorecon", f'echo "$@" >> {log}').parent))
    (disk.root / "etc").mkdir(0o711)
    progress = disk.open()
    progress.put(disk.root / "etc", KitEntry("directory", 0o755, 7, 7))
    progress.put(disk.root / "etc/pki", KitEntry("directory", 0o700, 5, 6))
    progress.put(disk.root / "etc/pki/key", file("key", uid=3, gid=4))
    assert owners == {"pki": (5, 6), "key": (3, 4)}
    assert [disk.files()[path][0] & 0o777 for path in ("/etc", "/etc/pki")] == [0o711, 0o700]
    assert log.read_text().splitlines() == [f"-R {disk.root}/etc/pki", f"-R {disk.root}/etc/pki/key"]
