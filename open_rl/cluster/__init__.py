"""Starting a run's processes: on this machine, on several nodes, or on Beaker."""

from open_rl.cluster.former_mount import with_former_folders
from open_rl.cluster.node import find_node, with_job_nodes
from open_rl.config import Config
from open_rl.errors import LeaderGone
from open_rl.processes.launcher import is_first_rank, is_launched
from open_rl.run_folder import Result


def start(config: Config) -> Result:
    """Trains in this process if it is the only learner, or one that torchrun started. Otherwise starts the learners."""
    node = None
    try:
        config = with_former_folders(config)
        config.check_training()
        if not is_launched():
            config = with_job_nodes(config)
            node = find_node(config)
            if config.learner.learners_by_node != [1]:
                from open_rl.cluster.supervisor import supervise

                return supervise(config, node)

        from open_rl import run  # Importing torch takes seconds; a wrong setting should not wait for it.

        return run.fit(config)
    except Exception as error:
        # One process speaks for the job: the first, or if that one has gone, the second node's.
        speaks = is_first_rank() and (node is None or node.number == int(isinstance(error, LeaderGone)))
        if speaks and (config.tracking.send_slack_alerts or config.run.callbacks.get("slack")):
            from open_rl.config.callbacks import announce_failure

            announce_failure(config, error)
        raise
