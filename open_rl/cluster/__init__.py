"""Starting a run's processes: on this machine, on several nodes, or as a job of Beaker or Slurm."""

import os
import pkgutil
import tempfile
from pathlib import Path
from typing import Any

from open_rl.cluster.node import Node, find_node, with_job_nodes
from open_rl.config import Config
from open_rl.errors import LeaderGone
from open_rl.processes.imports import importing_many
from open_rl.processes.launcher import is_first_rank, is_launched
from open_rl.stored.folder import Result, RunFolder


def start(config: Config) -> Result:
    """Trains, and returns what the run's folder then holds."""
    node = None
    with tempfile.NamedTemporaryFile() as folder_note:

        def run_folder() -> RunFolder:
            return RunFolder(Path(os.fsdecode(Path(folder_note.name).read_bytes()) or config.run.folder))

        try:
            config.check_training()
            config, node = _placed(config)
            _run("open_rl.run.training:fit", config, node, Path(folder_note.name))
            return run_folder().result()
        except Exception as error:
            # One process speaks for the job: the first, or if that one has gone, the second node's.
            speaking_node = 1 if isinstance(error, LeaderGone) else 0
            speaks = is_first_rank() and (node is None or node.number == speaking_node)
            if speaks and (config.tracking.send_slack_alerts or config.run.callbacks.get("slack")):
                from open_rl.config.callbacks import announce_failure

                announce_failure(config, error, run_folder())
            raise


def on_learners(function: str, config: Config, *arguments: Any) -> None:
    """Calls `module:name` with the config and the arguments on every learner."""
    _run(function, *_placed(config), *arguments)


def _placed(config: Config) -> tuple[Config, Node | None]:
    """Returns the config with the job's nodes, and this node: None under torchrun, which starts the learners."""
    if is_launched():
        return config, None
    config = with_job_nodes(config)
    return config, find_node(config)


def _run(function: str, config: Config, node: Node | None, *arguments: Any) -> None:
    """Calls the function in this process, or in the learners that a supervisor starts.

    It goes by its name, since importing it takes seconds, and a wrong setting should not wait for that.
    """
    if node is None or config.learner.learners_by_node == [1]:
        with importing_many():
            imported = pkgutil.resolve_name(function)
        imported(config, *arguments)
    else:
        from open_rl.cluster.supervisor import supervise

        supervise(config, node, function, arguments)
