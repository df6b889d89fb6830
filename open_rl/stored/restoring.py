"""Brings a run back from `remote_checkpoint_dir`, onto a disk that is empty or behind."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from open_rl.errors import InputError, RunError, first_line
from open_rl.files import set_aside
from open_rl.stored.checkpoints import CheckpointFolder, Position
from open_rl.stored.folder import RunFolder, locked_run
from open_rl.stored.forms import RUN_RECORD, RemoteCopy
from open_rl.stored.remote import DamagedCopy, Manifests, RemoteCheckpoints
from open_rl.stored.resume import begun_run
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)


def restore(url: str, folder: RunFolder, checkpoint_state_dir: str | None) -> None:
    """Fetches the newest whole copy, if the disk has nothing as new. Call it on the first rank."""
    remote = RemoteCheckpoints(url)
    checkpoint_dir = folder.checkpoints(checkpoint_state_dir)
    record = begun_run(folder, checkpoint_dir)
    local = CheckpointFolder(checkpoint_dir, record.run_id).by_position() if record else {}
    try:
        with Activity(f"Looking for checkpoints in {url}", None):
            copies = remote.manifests()
            remote.check_writable()
    except InputError:
        raise
    except Exception as error:  # Each store's client has errors of its own.
        if local:
            log.warning("%s cannot be used (%s). The run goes on from its own disk.", url, first_line(error))
            return
        raise RunError(
            f"remote_checkpoint_dir {url} cannot be used ({first_line(error)}). Check the bucket's name, the "
            "credentials and the network. The run does not start, since its checkpoints may be there."
        ) from None

    for copy in filter(None, copies.values()):
        _refuse_another_run(copy, url, folder, record.run_id if record else None)
    newer = {position: copy for position, copy in copies.items() if position > max(local, default=Position(0))}
    if not newer or folder.foreign_file():  # The start refuses such a folder.
        return
    with locked_run(folder, checkpoint_state_dir):
        _fetch_newest(remote, newer, folder, checkpoint_dir, has_local=bool(local))


def _refuse_another_run(copy: RemoteCopy, url: str, folder: RunFolder, local_id: str | None) -> None:
    """Refuses a copy of another run. An empty disk has no run's id, so there the folder's name decides."""
    name = Path(copy["output_dir"]).name
    if local_id not in (None, copy["run_id"]):
        raise InputError(f"{url} holds another run than {folder.path} does. Choose another remote_checkpoint_dir.")
    if local_id is None and name != folder.path.resolve().name:
        raise InputError(
            f"{url} holds the run of {copy['output_dir']}. Choose another remote_checkpoint_dir, or to continue that "
            f"run, an output_dir that is named {name}."
        )


def _fetch_newest(
    remote: RemoteCheckpoints, copies: Manifests, folder: RunFolder, checkpoints: Path, has_local: bool
) -> None:
    """Fetches the newest copy that is whole, and removes the damaged ones that are newer."""
    damaged = []
    for position, copy in reversed(copies.items()):
        try:
            if copy is None:
                raise DamagedCopy(f"{position.folder_name}.json cannot be read")
            with Activity(f"Fetching {position.folder_name} from {remote.url}", None):
                _fetch(remote, copy, folder, checkpoints / position.folder_name)
        except DamagedCopy as problem:
            log.warning("The copy of %s in %s is damaged: %s.", position.folder_name, remote.url, problem)
            damaged.append(position)
        except Exception as error:
            raise RunError(
                f"Fetching {position.folder_name} from {remote.url} failed ({first_line(error)}). "
                "The same command tries again."
            ) from error
        else:
            log.info("%s is fetched from %s.", position, remote.url)
            break
    else:
        if not has_local:
            raise InputError(f"No copy in {remote.url} is whole. To start anew, choose another remote_checkpoint_dir.")
    if damaged:  # Or the steps that are trained again would find their damaged objects, and not send them.
        for position in damaged:
            remote.remove_manifest(position)
        remote.prune(None)


def _fetch(remote: RemoteCheckpoints, copy: RemoteCopy, folder: RunFolder, checkpoint: Path) -> None:
    """Puts a copy in place: the record first and the checkpoint last, so that after a kill all is fetched again."""
    partial = checkpoint.with_name(f"{checkpoint.name}-tmp")
    run_files = folder.path / ".fetched"
    for each in (partial, run_files):
        shutil.rmtree(each, ignore_errors=True)
    try:
        remote.fetch(copy, partial, run_files)
        (run_files / RUN_RECORD).replace(folder.record)
        if target := copy["traces_link"]:
            _link_traces(folder, Path(target))
        for name in copy["run"].keys() - {RUN_RECORD}:
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(run_files / name, folder.path / name)  # The traces may be on another disk.
        if checkpoint.exists():  # It is half written, or not this run's.
            set_aside(checkpoint, "other")
        partial.rename(checkpoint)
    finally:
        for each in (partial, run_files):
            shutil.rmtree(each, ignore_errors=True)


def _link_traces(folder: RunFolder, target: Path) -> None:
    """Links traces/ to `target`. If this machine cannot have that place, they stay in the run's own folder."""
    with suppress(OSError):
        target.mkdir(parents=True, exist_ok=True)
        folder.traces.symlink_to(target)
