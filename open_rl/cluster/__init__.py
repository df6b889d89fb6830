"""Starting a run's processes: on this machine, on several nodes, or on Beaker."""

import os

from open_rl.config import Config
from open_rl.run_folder import Result


def start(config: Config) -> Result:
    """Trains in this process if it is the only learner, or one that torchrun started. Otherwise starts the learners."""
    config.check_training()
    if "LOCAL_RANK" not in os.environ:
        from open_rl.cluster.node import find_node

        node = find_node(config)
        if config.learner.learners_by_node != [1]:
            from open_rl.cluster.supervisor import supervise

            return supervise(config, node)

    from open_rl import run  # Importing torch takes seconds; a wrong setting should not wait for it.

    return run.fit(config)
